/** Measures POST-to-result latency. The load is open-loop: latency starts at a request's scheduled send time. */
import { deepStrictEqual } from 'node:assert';
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { mkdtempSync } from 'node:fs';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { Pool, request } from 'undici';
import { CLI, createTokens, waitUntil } from '../../scripts/server-client.mjs';
import { runWithCluster } from '../harness/cluster.mjs';
import { formatCount, formatTargetStatus } from '../harness/measurements.mjs';
import { resolveProjectPath } from '../harness/paths.mjs';

const JOB = 'bench/extra-jobs/ingest.ts';
const RECORDS_PER_SECOND = 20_000;
const RECORDS_PER_POST = 100;
const WARM_UP_SECONDS = 3;
const MEASURED_SECONDS = 10;
const TARGET_MS = 50;

const formatRecordLine = (id) =>
  `{"id":${id},"user":${(id * 7919) % 10_000},"path":"/products/${id % 500}","cents":${id % 9973}}\n`;
const getPercentile = (sorted, fraction) => sorted[Math.ceil(fraction * sorted.length) - 1];

/** `results` provides the job's output: one record id per line. */
async function measureLatency({ scale }, { url, token, results }) {
  const getPostCount = (seconds) => Math.ceil((seconds * scale * RECORDS_PER_SECOND) / RECORDS_PER_POST);
  const [warmUpPostCount, postCount] = [
    getPostCount(WARM_UP_SECONDS),
    getPostCount(WARM_UP_SECONDS + MEASURED_SECONDS),
  ];
  const resultMs = new Float64Array(postCount * RECORDS_PER_POST).fill(Number.NaN);
  const pool = new Pool(url, { connections: 64 });
  const startMs = performance.now();
  const getDueTimeMs = (postIndex) => startMs + (postIndex * RECORDS_PER_POST * 1000) / RECORDS_PER_SECOND;

  let [resultCount, partialLine] = [0, ''];
  results.on('data', (bytes) => {
    const nowMs = performance.now();
    const lines = (partialLine + bytes).split('\n');
    partialLine = lines.pop();
    resultCount += lines.length;
    for (const id of lines.map(Number)) resultMs[id] = nowMs - getDueTimeMs(Math.floor(id / RECORDS_PER_POST));
  });

  async function sendPost(postIndex) {
    const { statusCode, body } = await pool.request({
      method: 'POST',
      path: '/v1/streams/events',
      headers: { authorization: `Bearer ${token}`, 'idempotency-key': `post-${postIndex}` },
      body: Array.from({ length: RECORDS_PER_POST }, (_, i) => formatRecordLine(postIndex * RECORDS_PER_POST + i)).join(
        '',
      ),
    });
    deepStrictEqual(statusCode, 200, await body.text());
    return performance.now() - getDueTimeMs(postIndex);
  }

  const responses = [];
  for (let postIndex = 0; postIndex < postCount; postIndex++) {
    if (getDueTimeMs(postIndex) > performance.now())
      await sleep(Math.ceil(getDueTimeMs(postIndex) - performance.now()));
    responses.push(sendPost(postIndex));
    // Prevents an unhandled rejection. The promise is awaited below.
    responses[postIndex].catch(() => {});
  }
  const responseMs = Float64Array.from(await Promise.all(responses).finally(() => pool.close()))
    .slice(warmUpPostCount)
    .sort();
  await waitUntil('the results', () => resultCount >= resultMs.length);
  const missingCount = resultMs.filter(Number.isNaN).length;
  deepStrictEqual(
    [resultCount, missingCount],
    [resultMs.length, 0],
    `Received ${resultCount} results with ${missingCount} ids missing, expected ${resultMs.length} with none missing.`,
  );
  const sorted = resultMs.slice(warmUpPostCount * RECORDS_PER_POST).sort();
  return {
    responseP99Ms: getPercentile(responseMs, 0.99),
    medianMs: getPercentile(sorted, 0.5),
    p99Ms: getPercentile(sorted, 0.99),
    maxMs: getPercentile(sorted, 1),
  };
}

async function measureLocalRun(bench) {
  const tokens = createTokens();
  const child = spawn(process.execPath, [CLI, 'run', resolveProjectPath(JOB), '--port=0'], {
    cwd: mkdtempSync(join(bench.tempDirectory, 'ingest-')),
    env: { ...process.env, ...tokens },
  });
  const ended = once(child, 'close');
  let stderr = '';
  child.stderr.on('data', (text) => (stderr += text));
  try {
    const [url] = await waitUntil('the port', () => /http:\/\/[\d.:]+(?=\/)/.exec(stderr));
    return await measureLatency(bench, { url, token: tokens.MILLRACE_TOKEN, results: child.stdout });
  } finally {
    child.kill();
    await ended;
  }
}

const measureServerRun = (bench) =>
  runWithCluster(bench, async ({ startServer, deployJob, token }) => {
    const { url, api } = await startServer();
    await deployJob(JOB);
    const { id } = await api.postJson('/v1/jobs/ingest/runs');
    const { body } = await request(`${url}/v1/runs/${id}/results`, { headers: { authorization: `Bearer ${token}` } });
    return measureLatency(bench, { url, token, results: body.on('error', () => {}) }).finally(() => body.destroy());
  });

export async function runIngestSection(bench) {
  const rows = [
    { name: 'millrace run --port', ...(await measureLocalRun(bench)) },
    { name: 'a server', ...(await measureServerRun(bench)) },
  ];
  const createMsColumn = (field) => (row) => `${row[field].toFixed(1)} ms`;
  const columns = {
    Mode: (row) => row.name,
    'Response, 99th percentile': createMsColumn('responseP99Ms'),
    'Result, median': createMsColumn('medianMs'),
    'Result, 99th percentile': createMsColumn('p99Ms'),
    'Result, slowest': createMsColumn('maxMs'),
    Target: () => `${TARGET_MS} ms`,
    Result: (row) => formatTargetStatus(row.p99Ms < TARGET_MS),
  };
  const loadDescription = `${formatCount(RECORDS_PER_SECOND)} records a second, in requests of ${RECORDS_PER_POST}`;
  return {
    title: `from POST to result at ${loadDescription}, with one exchange and checkpoints, on SQLite`,
    columns,
    rows,
  };
}
