import { setTimeout as sleep } from 'node:timers/promises';
import { describe, expect, test } from 'vitest';
import { MB } from '../../../src/base/settings/units.ts';
import { describeBottleneck } from '../../../src/coordinator/metrics/bottleneck.ts';
import { createExchangeStats } from '../../../src/exchange/protocol.ts';
import type { Graph } from '../../../src/plan/graph.ts';
import { createShuffleFlow, runObserved, type TransportWrapper } from './observed-run.ts';

test('the exchange metrics match the traffic measured at the transport', async () => {
  const { summary, traffic } = await runObserved(createShuffleFlow(4000), {
    workers: 2,
    settings: { 'exchange.bypass-loopback': true },
  });
  const { rawBytes, wireBytes, bypassedBytes, responses, ...otherStats } = summary.exchange;
  expect(rawBytes / (4000 * 1000)).toBeCloseTo(1, 1);
  expect(bypassedBytes / rawBytes).toBeCloseTo(0.5, 1);
  expect(wireBytes).toBe(traffic.bodyBytes);
  expect(wireBytes / (rawBytes - bypassedBytes)).toBeCloseTo(1, 1);
  expect(responses).toBeGreaterThanOrEqual(8);
  expect(responses).toBeLessThan(traffic.requestCount);
  expect(otherStats).toMatchObject({ maxResponseBytes: traffic.maxBodyBytes, integrityRetries: 0 });
  expect(otherStats.peakSinkBytes).toBeGreaterThanOrEqual(traffic.maxRetainedBytes);
  expect(otherStats.peakClientBytes).toBeGreaterThan(0);
});

test('behind a slow link the producer is blocked and the consumer starved', async () => {
  const wrapTransport: TransportWrapper = (transport) => (request, onChunk) =>
    sleep(10).then(() => transport(request, onChunk));
  const { summary } = await runObserved(createShuffleFlow(400, 1), {
    wrapTransport,
    settings: { 'sink.max-buffer-size': '16KB' },
  });
  expect(summary.stages[0]).toMatchObject({ recordsIn: 400, recordsOut: 400 });
  expect(summary.stages[0].blockedMs).toBeGreaterThan(0);
  expect(summary.stages[1].starvedMs).toBeGreaterThan(0);
  expect(summary.bottleneck).toMatch(/^The bottleneck was [^\n]+\.$/);
});

describe('the bottleneck description', () => {
  const graph: Graph = {
    stages: [
      { id: 0, tasks: 2, steps: ['readCsv'], splits: 8 },
      { id: 1, tasks: 1, steps: ['results'] },
    ],
    edges: [{ id: 0, from: 0, to: 1, route: 'gather', isOrdered: true, spills: false }],
  };

  // Each stage's time per task: busy, starved, blocked.
  test.each([
    ['a busy producer', [950, 50, 0], [100, 900, 0], /was stage 0.*readCsv.*busy 95% of the time\.$/],
    [
      'a busy single-task consumer',
      [100, 0, 900],
      [980, 20, 0],
      /was stage 1.*busy 98% of the time, in a single task\.$/,
    ],
    ['slow input', [100, 900, 0], [50, 950, 0], /was the input of stage 0.*90%/],
    ['a slow reader of results', [100, 0, 900], [50, 0, 950], /was the consumer of the output of stage 1.*95%/],
    ['a slow link', [100, 0, 900], [50, 950, 0], /was the exchange from stage 0 to stage 1.*85%.*5MB crossed/],
    ['a run dominated by startup time', [100, 0, 0], [20, 80, 0], /was startup and shutdown/],
    ['a run with no measured time', [0, 0, 0], [0, 0, 0], /was startup and shutdown/],
  ])('names %s', (_, producer, consumer, expectedMessage) => {
    const stages = [producer, consumer].map((times, id) => {
      const [busyMs, starvedMs, blockedMs] = times.map((ms) => ms * graph.stages[id].tasks);
      return { ...graph.stages[id], attempts: 1, recordsIn: 0, recordsOut: 0, busyMs, starvedMs, blockedMs };
    });
    const exchange = { ...createExchangeStats(), wireBytes: 5 * MB };
    expect(describeBottleneck({ durationMs: 1100, stages }, graph, exchange)).toMatch(expectedMessage);
  });
});
