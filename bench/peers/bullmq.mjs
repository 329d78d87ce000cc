// The subtasks workload on BullMQ, timed from the first add to the last result, after a warm-up in the same process.
// Usage: node bench/peers/bullmq.mjs HOST PORT COUNT
import { Queue, Worker } from 'bullmq';

const CONCURRENCY = 10;
const JOBS_PER_ADD = 1000;
const WARM_UP_JOBS = 5000;

const [host, port, count] = process.argv.slice(2);
const connection = { host, port: Number(port) };

async function measureJobs(jobCount) {
  const name = `subtasks-${process.pid}-${jobCount}`;
  const queue = new Queue(name, { connection });
  const worker = new Worker(name, async (job) => job.data * 2, { connection, concurrency: CONCURRENCY });
  await Promise.all([queue.waitUntilReady(), worker.waitUntilReady()]);
  const totals = { done: 0, total: 0 };
  const finished = new Promise((resolve, reject) => {
    worker.on('error', reject).on('failed', (_job, error) => reject(error));
    worker.on('completed', (_job, result) => {
      totals.total += result;
      if (++totals.done === jobCount) resolve();
    });
  });
  const startedMs = performance.now();
  for (let first = 0; first < jobCount; first += JOBS_PER_ADD) {
    const length = Math.min(JOBS_PER_ADD, jobCount - first);
    await queue.addBulk(Array.from({ length }, (_, i) => ({ name: 'double', data: first + i })));
  }
  await finished;
  const seconds = (performance.now() - startedMs) / 1000;
  await worker.close();
  await queue.obliterate();
  await queue.close();
  return { seconds, result: totals };
}

await measureJobs(Math.min(WARM_UP_JOBS, Number(count)));
console.log(JSON.stringify(await measureJobs(Number(count))));
