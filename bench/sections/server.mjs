/** Measures a default server on SQLite: subtasks compared with BullMQ, and /pipe with small and large bodies. */
import { deepStrictEqual } from 'node:assert';
import { once } from 'node:events';
import { request } from 'node:http';
import { pipeline } from 'node:stream/promises';
import { crc32 } from 'node:zlib';
import { runWithCluster } from '../harness/cluster.mjs';
import { ECHO_JOB, ECHO_REQUEST, sendEchoRequest } from '../harness/echo.mjs';
import {
  formatBytes,
  formatCount,
  formatSeconds,
  formatTargetStatus,
  summarizeTimings,
} from '../harness/measurements.mjs';
import { watchProcess, watchWorkers } from '../harness/peak-memory.mjs';
import { assertDoubled } from '../harness/subtask-job.mjs';
import { measureSubtaskSpeed } from '../harness/subtask-speed.mjs';

const TARGET_MS = 20;
const QUERY_TARGET_MS = 1000;
const WARM_UP_REQUESTS = 20;

async function measureSubtasks(bench, { startServer, deployJob }) {
  const count = Math.ceil(100_000 * bench.scale);
  const { api } = await startServer();
  await deployJob('bench/jobs/subtasks.ts');
  const table = await measureSubtaskSpeed(bench, count, async (distribution) => {
    const startedMs = performance.now();
    const settings = { 'task.distribution': distribution };
    const { id } = await api.postJson('/v1/jobs/subtasks/runs', { params: { count }, settings });
    const [result] = await api.getResults(id);
    assertDoubled(result, count);
    return { seconds: (performance.now() - startedMs) / 1000 };
  });
  return { ...table, title: `${table.title}, from the request to the last result` };
}

async function measureSubtaskQueries(bench, { startServer, deployJob }) {
  const count = Math.ceil(1_000_000 * bench.scale);
  const { api } = await startServer();
  await deployJob('bench/extra-jobs/labelled.ts');
  const { id } = await api.postJson('/v1/jobs/labelled/runs', { params: { count } });
  await api.getResults(id);
  const queries = [
    ['First list, which builds the index', '', count],
    ['List', '', count],
    ['List failed subtasks', 'state=failed', Math.ceil(count / 1000)],
    ['Search for the last', `search=ORDER+${count - 1}+`, 1],
    ['Search that matches all', 'search=customer', count],
  ];
  const rows = [];
  for (const [name, query, expectedMatches] of queries) {
    const startedMs = performance.now();
    deepStrictEqual((await api.getJson(`/v1/runs/${id}/subtasks?${query}`)).matches, expectedMatches);
    rows.push({ name, ms: performance.now() - startedMs });
  }
  const columns = {
    Request: (row) => row.name,
    Time: (row) => `${row.ms.toFixed(0)} ms`,
    Target: () => `${QUERY_TARGET_MS} ms`,
    Result: (row) => formatTargetStatus(row.ms <= QUERY_TARGET_MS),
  };
  return { title: `listing and searching ${formatCount(count)} subtasks`, columns, rows };
}

async function measureSmallRequests(bench, { startServer, deployJob }) {
  const { api } = await startServer();
  await deployJob(ECHO_JOB);
  const count = Math.ceil(1000 * bench.scale);
  const seconds = [];
  for (let n = 0; n < WARM_UP_REQUESTS + count; n++) {
    const startedMs = performance.now();
    await sendEchoRequest(api, n);
    seconds.push((performance.now() - startedMs) / 1000);
  }
  const warmSeconds = seconds.slice(WARM_UP_REQUESTS).sort((a, b) => a - b);
  const row = {
    name: formatCount(count),
    firstMs: 1000 * seconds[0],
    medianMs: 1000 * summarizeTimings(warmSeconds).medianSeconds,
    p99Ms: 1000 * warmSeconds[Math.floor(0.99 * count)],
  };
  const columns = {
    Requests: (row) => row.name,
    'First, cold': (row) => `${row.firstMs.toFixed(0)} ms`,
    Median: (row) => `${row.medianMs.toFixed(1)} ms`,
    '99th percentile': (row) => `${row.p99Ms.toFixed(1)} ms`,
    Target: () => `${TARGET_MS} ms`,
    Result: (row) => formatTargetStatus(row.medianMs <= TARGET_MS),
  };
  return { title: '/pipe requests of one record, sent sequentially', columns, rows: [row] };
}

async function measureLargeBody(bytes, { startServer, deployJob, token }) {
  const { url, child } = await startServer();
  await deployJob(ECHO_JOB);
  const peaks = { serverPeakBytes: null, workerPeakBytes: null };
  watchProcess(child, (serverPeakBytes) => Object.assign(peaks, { serverPeakBytes }));
  watchWorkers(child, (workerPeakBytes) => Object.assign(peaks, { workerPeakBytes }));
  const createLines = (factor) =>
    Buffer.from(Array.from({ length: 500 }, (_, n) => `{"n":${factor * n},"text":"${'x'.repeat(100)}"}\n`).join(''));
  const [chunk, expectedChunk] = [createLines(1), createLines(2)];
  const chunks = Array(Math.ceil(bytes / chunk.length)).fill(chunk);
  const expected = chunks.reduce((crc) => crc32(expectedChunk, crc), 0);

  const startedMs = performance.now();
  const headers = { ...ECHO_REQUEST.headers, authorization: `Bearer ${token}` };
  const pipeRequest = request(url + ECHO_REQUEST.path, { method: 'POST', headers });
  const receiveResponse = async () => {
    const [response] = await once(pipeRequest, 'response');
    deepStrictEqual(response.statusCode, 200);
    let crc = 0;
    for await (const received of response) crc = crc32(received, crc);
    deepStrictEqual(crc, expected, `The results have checksum ${crc}, expected ${expected}.`);
  };
  await Promise.all([receiveResponse(), pipeline(chunks, pipeRequest)]);
  return { name: formatBytes(bytes), seconds: (performance.now() - startedMs) / 1000, ...peaks };
}

async function measureLargeBodies(bench) {
  const rows = [];
  for (const fraction of [0.25, 1])
    rows.push(await runWithCluster(bench, (cluster) => measureLargeBody(fraction * bench.scale * 2 ** 30, cluster)));
  const columns = {
    Body: (row) => row.name,
    Time: (row) => formatSeconds(row.seconds),
    'Peak of the server': (row) => formatBytes(row.serverPeakBytes),
    'Peak of the worker': (row) => formatBytes(row.workerPeakBytes),
  };
  return { title: 'a large body through /pipe and back, each on a new server', columns, rows };
}

export async function runServerSection(bench) {
  const speedTable = await runWithCluster(bench, (cluster) => measureSubtasks(bench, cluster));
  const smallRequestTable = await runWithCluster(bench, (cluster) => measureSmallRequests(bench, cluster));
  const queryTable = await runWithCluster(bench, (cluster) => measureSubtaskQueries(bench, cluster));
  return { ...speedTable, more: [queryTable, smallRequestTable, await measureLargeBodies(bench)] };
}
