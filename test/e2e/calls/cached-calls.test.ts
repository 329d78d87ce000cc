/** RxJS's own concatMap recurses through its backlog when calls become synchronous, and overflows the stack. */
import { expect, test } from 'vitest';
import { createLoggingProject, toClusterArgs, toSettingArgs } from '../../support/call-jobs.ts';
import { parseNdjson } from '../../support/files.ts';
import { createRange } from '../../support/records.ts';

const PROJECT_EXPRESSIONS = [
  'n < 3 ? sleep(100, n) : rx.of(n)',
  'n < 3 ? Promise.resolve(n) : [n]',
  'n === 0 ? rx.timer(300).pipe(rx.map(() => n)) : rx.of(n).pipe(rx.map((value) => value))',
  'n === 0 ? sleep(300, n) : rx.defer(() => [n])',
  'n === 0 ? sleep(300, n) : new rx.Observable((subscriber) => { subscriber.next(n); subscriber.complete(); })',
];

test("Millrace's concatMap delivers every record when only the first calls are async", async () => {
  const flows = PROJECT_EXPRESSIONS.map(
    (expression) => `m.range(0, 10000).pipe(m.concatMap((n) => ${expression}), rx.toArray())`,
  );
  expect(await createLoggingProject(`[${flows}]`).collectResults()).toEqual(
    PROJECT_EXPRESSIONS.map(() => createRange(10_000)),
  );
});

test.each([
  ...PROJECT_EXPRESSIONS.map((expression) => `rx.concatMap((n) => ${expression})`),
  ...PROJECT_EXPRESSIONS.slice(2).map(
    (expression) => `rx.concatMap((n) => ${expression}), rx.toArray(), rx.concatAll()`,
  ),
  `rx.mergeMap((n) => ${PROJECT_EXPRESSIONS[3]}, 1)`,
])("RxJS's own operator delivers every record or fails the run: %s", async (operators) => {
  const job = createLoggingProject(`m.range(0, 10000).pipe(${operators})`);
  const { code, stdout, stderr } = await job.runJob([...toClusterArgs(1), ...toSettingArgs('job.timeout=10s')]);
  expect(stderr).not.toContain('timed out');
  // Whether RxJS swallows the RangeError or delivers it depends on the frame in which the stack overflows.
  const overflowMatcher = expect.stringMatching(
    /^(Error: RxJS overflowed its stack in rx\.(concat|merge)Map at job\.ts:\d+|RangeError: Maximum call stack size exceeded)/,
  );
  if (code === 0) expect(parseNdjson(stdout)).toEqual(createRange(10_000));
  else expect({ code, stderr }).toEqual({ code: 1, stderr: overflowMatcher });
});
