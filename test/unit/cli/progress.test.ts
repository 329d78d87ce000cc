import { expect, test } from 'vitest';
import { ProgressDisplay } from '../../../src/cli/progress.ts';
import type { Progress } from '../../../src/coordinator/metrics/run-metrics.ts';

function createDisplay(isTTY: boolean) {
  const writes: string[] = [];
  const stream = { isTTY, columns: 60, rows: 24, write: (text: string) => writes.push(text) };
  return { display: new ProgressDisplay(stream as unknown as NodeJS.WriteStream), writes };
}

function createHalfDoneProgress(durationMs: number): Progress {
  const counts = { tasks: 1, attempts: 1, recordsIn: 5, recordsOut: 3, busyMs: 0, starvedMs: 0, blockedMs: 0 };
  return { state: 'running', durationMs, stages: [{ id: 0, steps: ['step'.repeat(30)], done: 0.5, ...counts }] };
}

test('on a TTY, progress bars fit the terminal width and are erased before a log line', () => {
  const { display, writes } = createDisplay(true);
  display.renderProgress(createHalfDoneProgress(250));
  display.log('hello\n');
  expect(writes).toEqual([expect.stringMatching(/█{8}░{8} +50%/), '\r\x1b[1A\x1b[0J', 'hello\n']);
  expect(writes[0].length).toBeLessThanOrEqual(60);
});

test('without a TTY, progress is printed periodically as a plain line', () => {
  const { display, writes } = createDisplay(false);
  for (const durationMs of [250, 5000, 5250]) display.renderProgress(createHalfDoneProgress(durationMs));
  expect(writes).toEqual(['5s  stage 0 50%: 5 in, 3 out\n']);
});
