import { filter, range, sortBy, tap } from 'millrace';
import { collect } from 'millrace/testing';
import * as rx from 'rxjs';
import { expect, test } from 'vitest';

test.each(Object.entries({ filter, tap }))(
  'a promise from %s fails the run, since nothing would await it',
  async (name, operator) => {
    const failure = { code: 'BAD_VALUE', message: expect.stringContaining(`${name} does not await`) };
    const step = operator(() => Promise.reject(new Error('unawaited rejection')));
    await expect(collect(range(0, 3).pipe(step))).rejects.toMatchObject(failure);
    await expect(collect(range(0, 3).pipe(rx.skip(1), step))).rejects.toMatchObject(failure);
  },
);

test('sortBy rejects a comparator', () => {
  expect(() => sortBy((a, b) => a - b)).toThrow(/A key of sortBy cannot be/);
});
