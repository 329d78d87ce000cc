import { from, subtasks } from 'millrace';
import { expect, test } from 'vitest';
import { ASYNC_OPERATORS, runInThread, sortNumbers } from '../../../support/call-jobs.ts';
import { parseNdjson, readText } from '../../../support/files.ts';

test('records without a unique key are not treated as duplicates', async () => {
  const records = [{ n: 1 }, { n: 2 }, { n: 3, url: 'a' }, { n: 3, url: 'a' }];
  const outcome = await runInThread(from(records).pipe(subtasks(({ n }) => n, { unique: ({ url }) => url })));
  expect(sortNumbers(outcome.records)).toEqual([1, 2, 3]);
});

test.each(Object.entries(ASYNC_OPERATORS))(
  "%s writes an error's cause to the rejects file",
  async (_, createOperator) => {
    const rejectWithCause = () => Promise.reject(new TypeError('fetch failed', { cause: new Error('ECONNRESET') }));
    const { summary } = await runInThread(from([1]).pipe(createOperator(rejectWithCause, { onFailure: 'reject' })));
    expect(parseNdjson(readText(summary.rejectsFile))).toMatchObject([{ error: 'fetch failed: ECONNRESET' }]);
  },
);
