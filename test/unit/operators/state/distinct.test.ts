import * as fc from 'fast-check';
import { distinct } from 'millrace';
import { checkPipeline } from 'millrace/testing';
import * as rx from 'rxjs';
import { expect, test } from 'vitest';
import { groupRecords } from '../../../support/keyed-model.ts';
import { collectObservable, expectMatchesModel, getKey, keys, rows, SEED } from '../../../support/keyed-records.ts';

test("distinct keeps each key's first record", () =>
  expectMatchesModel(rows, {
    buildPipeline: (source, records) => source(records).pipe(distinct(getKey)),
    computeExpected: (records) => groupRecords(records, getKey).map(([first]) => first),
  }));

test('without a key function, the record is the key', () =>
  checkPipeline(keys, distinct(), {
    reference: (records) => groupRecords(records, (key) => key).map(([first]) => first),
    seed: SEED,
    numRuns: 10,
  }));

test('on a plain Observable, distinct emits in the same order as RxJS', () =>
  fc.assert(
    fc.property(fc.array(fc.nat(9)), async (numbers) => {
      expect(await collectObservable(rx.from(numbers).pipe(distinct()))).toEqual(
        await collectObservable(rx.from(numbers).pipe(rx.distinct())),
      );
    }),
    { seed: SEED },
  ));
