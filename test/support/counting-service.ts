/** A loopback HTTP service that measures the number of concurrent requests on the server side. */
import { once } from 'node:events';
import { createServer } from 'node:http';
import type { AddressInfo } from 'node:net';
import { setTimeout as sleep } from 'node:timers/promises';
import { onTestFinished } from 'vitest';

export interface PeakConcurrency {
  global: number;
  worker: number;
  key: number;
}

export interface ServiceOptions {
  /** Responses are delayed until concurrency reaches these peaks, so that a slow machine also reaches them. */
  blockUntilPeaks?: Partial<PeakConcurrency>;
  /** The request whose response instructs the caller to kill its worker. */
  killAtRequest?: number;
}

/** A timeout, so that a test whose expected peak is never reached fails instead of hanging. */
const MAX_BLOCK_MS = 8000;
const RESPONSE_DELAY_MS = 15;

/** The first attempt for every fifth record is rejected. */
export async function startService({ blockUntilPeaks = {}, killAtRequest }: ServiceOptions = {}) {
  const peaks: PeakConcurrency = { global: 0, worker: 0, key: 0 };
  const openCounts = new Map<string, number>();
  /** Times are relative to the `/start` request, which precedes every call. */
  const arrivals: { atMs: number; key: string; worker: string; attempt: number }[] = [];
  let startMs = 0;
  let blockDeadlineMs: number | undefined;
  const hasReachedPeaks = () =>
    Object.entries(blockUntilPeaks).every(([name, peak]) => peaks[name as keyof PeakConcurrency] >= peak);

  const server = createServer(async (request, response) => {
    if (request.url === '/start') {
      startMs ||= performance.now();
      return void response.end();
    }
    const [, record, key, worker, attempt] = String(request.url).split('/');
    const requestNumber = arrivals.push({ atMs: performance.now() - startMs, key, worker, attempt: Number(attempt) });
    const counters = Object.entries({ global: '', worker, key }) as [keyof PeakConcurrency, string][];
    const updateCounts = (delta: number) => {
      for (const [name, id] of counters) {
        const openCount = (openCounts.get(name + id) ?? 0) + delta;
        openCounts.set(name + id, openCount);
        peaks[name] = Math.max(peaks[name], openCount);
      }
    };
    let isOpen = true;
    const closeRequest = () => {
      if (isOpen) updateCounts(-1);
      isOpen = false;
    };
    updateCounts(1);
    response.on('close', closeRequest);
    blockDeadlineMs ??= performance.now() + MAX_BLOCK_MS;
    while (!hasReachedPeaks() && performance.now() < blockDeadlineMs) await sleep(5);
    await sleep(RESPONSE_DELAY_MS);
    closeRequest();
    response.end(
      requestNumber === killAtRequest ? 'kill' : Number(record) % 5 === 0 && attempt === '1' ? 'busy' : 'ok',
    );
  });
  await once(server.listen(0, '127.0.0.1'), 'listening');
  onTestFinished(() => {
    server.closeAllConnections();
    server.close();
  });

  /** Job source code that defines `startClock()` and `callService(n, ctx)`. The key of record `n` is `n % 3`. */
  const clientSource = `import * as http from 'node:http';
const getText = (path) => new Promise((resolve, reject) => http
  .get({ host: '127.0.0.1', port: ${(server.address() as AddressInfo).port}, path }, (response) => resolve(response.toArray()))
  .on('error', reject)).then((chunks) => chunks.join(''));
const startClock = () => getText('/start');
async function callService(n, ctx) {
  const body = await getText(['', n, n % 3, ctx.worker, ctx.attempt].join('/'));
  if (body === 'kill') killWorker();
  if (body !== 'ok') throw new Error(body);
  return n;
}`;
  return { peaks, arrivals, clientSource };
}
