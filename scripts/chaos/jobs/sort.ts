import { setTimeout as sleep } from 'node:timers/promises';
import { batch, concatMap, job, sortBy } from 'millrace';
import { createSlowSource } from './slow.ts';

export default job({
  name: 'sort',
  params: { count: Number, keys: Number },
  flow: ({ count, keys }) =>
    createSlowSource(count).pipe(
      sortBy((n) => n % keys),
      batch(count / 20),
      // Delays the results, so that a fault can occur between two results.
      concatMap(async function* (numbers) {
        await sleep(50);
        yield* numbers;
      }),
    ),
});
