import { beforeEach, expect, onTestFinished, test, vi } from 'vitest';
import { addJitter, createExponentialBackoff, Retrier } from '../../../src/base/async/retrier.ts';

/** A simulated clock: each delay is recorded and advances it. */
const clock = vi.hoisted(() => ({ nowMs: 0, delaysMs: [] as number[] }));

vi.mock('node:timers/promises', async (importOriginal) => {
  const actual = await importOriginal<typeof import('node:timers/promises')>();
  const setTimeout = (delayMs: number, value: unknown, options: object) => {
    clock.delaysMs.push(delayMs);
    clock.nowMs += delayMs;
    return actual.setTimeout(0, value, options);
  };
  return { ...actual, setTimeout };
});

beforeEach(() => void Object.assign(clock, { nowMs: 0, delaysMs: [] }));

const getTimeMs = () => clock.nowMs;
const getDelayMs = createExponentialBackoff(10, 50);

/** An operation whose first `failureCount` attempts fail. It returns the number of the attempt that succeeds. */
const createOperation = (failureCount: number) => async (attempt: number) => {
  if (attempt <= failureCount) throw new Error(`failure ${attempt}`);
  return attempt;
};

test('the delays double up to maxDelayMs, and a success has none', async () => {
  expect(await new Retrier({ getDelayMs }).run(createOperation(5))).toBe(6);
  expect(clock.delaysMs).toEqual([10, 20, 40, 50, 50]);
  expect(getDelayMs(2000)).toBe(50);
});

test('maxAttempts includes the first attempt, and the last error is thrown without a delay', async () => {
  await expect(new Retrier({ getDelayMs, maxAttempts: 3 }).run(createOperation(3))).rejects.toThrow('failure 3');
  expect(clock.delaysMs).toEqual([10, 20]);
  expect(await new Retrier({ getDelayMs, maxAttempts: 3 }).run(createOperation(2))).toBe(3);
});

test.each([
  [0, 1],
  [30, 3],
  [31, 4],
])('timeoutMs=%i counts from the first failure, and ends at attempt %i', async (timeoutMs, lastAttempt) => {
  const createLimitError = (cause: unknown) => new Error('timed out', { cause });
  const retrier = new Retrier({ getDelayMs, timeoutMs, getTimeMs, createLimitError });
  clock.nowMs = 1000;
  await expect(retrier.run(createOperation(Infinity))).rejects.toMatchObject({
    message: 'timed out',
    cause: { message: `failure ${lastAttempt}` },
  });
});

test('an error that is not retryable is rethrown unchanged', async () => {
  const [error, onRetry, createLimitError] = [new Error('fatal'), vi.fn(), vi.fn()];
  const retrier = new Retrier({ getDelayMs, maxAttempts: 1, isRetryable: () => false, onRetry, createLimitError });
  await expect(retrier.run(() => Promise.reject(error))).rejects.toBe(error);
  expect([onRetry.mock.calls, createLimitError.mock.calls, clock.delaysMs]).toEqual([[], [], []]);
});

test('reset restarts the backoff and both limits', async () => {
  const retrier = new Retrier({ getDelayMs, maxAttempts: 3, timeoutMs: 30, getTimeMs });
  const result = await retrier.run((attempt) => {
    if (attempt % 2 === 1) retrier.reset();
    return createOperation(6)(attempt);
  });
  expect([result, clock.delaysMs]).toEqual([7, [10, 20, 10, 20, 10, 20]]);
});

test('operations share the failure count, and a success resets it', async () => {
  const retrier = new Retrier({ getDelayMs });
  await retrier.waitBeforeRetry(new Error('another operation'));
  await retrier.run(createOperation(1));
  await retrier.run(createOperation(1));
  expect(clock.delaysMs).toEqual([10, 20, 10]);
});

test('onRetry completes before each delay, and its error ends the retries', async () => {
  const calls: unknown[] = [];
  async function onRetry(error: unknown, failureCount: number) {
    await new Promise(setImmediate);
    calls.push([(error as Error).message, failureCount, clock.delaysMs.length]);
    if (failureCount === 2) throw new Error('onRetry failed');
  }
  await expect(new Retrier({ getDelayMs, onRetry }).run(createOperation(5))).rejects.toThrow('onRetry failed');
  expect(calls).toEqual([
    ['failure 1', 1, 0],
    ['failure 2', 2, 1],
  ]);
});

test('an aborted signal allows the first attempt and onRetry, and rejects the delay', async () => {
  const [operation, onRetry] = [vi.fn(createOperation(1)), vi.fn()];
  const result = new Retrier({ getDelayMs, onRetry }).run(operation, AbortSignal.abort());
  await expect(result).rejects.toMatchObject({ name: 'AbortError' });
  expect([operation.mock.calls.length, onRetry.mock.calls.length]).toEqual([1, 1]);
});

test('jitter scales a delay by 0.5 to 1.5', () => {
  const random = vi.spyOn(Math, 'random').mockReturnValueOnce(0).mockReturnValueOnce(0.75);
  onTestFinished(() => random.mockRestore());
  expect([addJitter(100), addJitter(100)]).toEqual([50, 125]);
});
