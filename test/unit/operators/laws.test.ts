import * as fc from 'fast-check';
import { filter, flatMap, map, merge, repartition, take, tap } from 'millrace';
import { checkPipeline } from 'millrace/testing';
import * as rx from 'rxjs';
import { test } from 'vitest';
import { seed } from '../../support/arbitraries.ts';
import { createThrowingMapper, runWithRxjs } from '../../support/records.ts';

type Operator = rx.OperatorFunction<number, unknown>;

const isOdd = (n: number) => n % 2 === 1;
const toLabeledRecord = (n: number) => ({ n, text: `#${n}` });
const repeatValue = (n: number) => new Array<number>(n % 4).fill(n);
function* generateSequence(n: number) {
  for (let i = 0; i < n % 3; i++) yield n + i;
}
const emitErrorMessage = rx.catchError((error: Error) => rx.of(error.message));
const createRxjsCase = (operator: Operator): [Operator, Operator] => [operator, operator];

const CASES: Record<string, [millrace: Operator, rxjs: Operator]> = {
  map: [map(toLabeledRecord), rx.map(toLabeledRecord)],
  filter: [filter(isOdd), rx.filter(isOdd)],
  tap: [tap(toLabeledRecord), rx.tap(toLabeledRecord)],
  flatMap: [flatMap(repeatValue), rx.concatMap(repeatValue)],
  'fused steps around two flatMaps': [
    rx.pipe(flatMap(generateSequence), filter(isOdd), flatMap(repeatValue), map(toLabeledRecord)),
    rx.pipe(rx.concatMap(generateSequence), rx.filter(isOdd), rx.concatMap(repeatValue), rx.map(toLabeledRecord)),
  ],
  take: [rx.pipe(filter(isOdd), take(9)), rx.pipe(rx.filter(isOdd), rx.take(9))],
  'take(0)': [take(0), rx.take(0)],
  'take downstream of an error': [
    rx.pipe(map(createThrowingMapper(7)), take(9)),
    rx.pipe(rx.map(createThrowingMapper(7)), rx.take(9)),
  ],
  repartition: [rx.pipe(repartition(3), map(toLabeledRecord), repartition()), rx.map(toLabeledRecord)],
  'merge of a fork': [
    (input) => merge(input.pipe(filter(isOdd)), input.pipe(map(toLabeledRecord))),
    (input) => rx.merge(input.pipe(rx.filter(isOdd)), input.pipe(rx.map(toLabeledRecord))),
  ],
  'a flow merged with itself': [(input) => merge(input, input), (input) => rx.merge(input, input)],
  'an uncaught error': [map(createThrowingMapper(7)), rx.map(createThrowingMapper(7))],
  'a caught error': [
    rx.pipe(flatMap(repeatValue), map(createThrowingMapper(7)), emitErrorMessage),
    rx.pipe(rx.concatMap(repeatValue), rx.map(createThrowingMapper(7)), emitErrorMessage),
  ],
  'the earlier of two errors': [
    rx.pipe(map(createThrowingMapper(7)), take(90), map(createThrowingMapper(8)), emitErrorMessage),
    rx.pipe(rx.map(createThrowingMapper(7)), rx.take(90), rx.map(createThrowingMapper(8)), emitErrorMessage),
  ],
  'an RxJS operator between Millrace operators': [
    rx.pipe(filter(isOdd), rx.pairwise(), flatMap(rx.identity), rx.bufferCount(3)),
    rx.pipe(rx.filter(isOdd), rx.pairwise(), rx.concatAll(), rx.bufferCount(3)),
  ],
  'rx.scan': createRxjsCase(rx.scan((total, n, index) => total * 0.5 + n * index, 0)),
  'rx.takeWhile': createRxjsCase(rx.takeWhile((n) => n !== 7)),
  'rx.last': createRxjsCase(rx.last()),
  'an asynchronous rx.concatMap': createRxjsCase(rx.concatMap(async (n) => toLabeledRecord(n))),
  'an operator that subscribes twice': createRxjsCase((input) => rx.zip(input, input.pipe(rx.skip(1)))),
};

test.each(Object.entries(CASES))('%s matches RxJS for any partitioning', (_, [operator, referenceOperator]) =>
  checkPipeline(fc.nat(40), operator, {
    seed,
    numRuns: 12,
    reference: (records) => runWithRxjs(records, referenceOperator),
  }),
);
