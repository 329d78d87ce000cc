import 'millrace/nats';
import 'millrace/postgres';
import * as fc from 'fast-check';
import { distinct, map, range, run } from 'millrace';
import { checkPipeline, collect } from 'millrace/testing';
import { lastValueFrom, toArray } from 'rxjs';

const sums = [];
for await (const sum of run('sums.ts').results) sums.push(sum);

const createFlow = () => range(1, 3).pipe(map((n) => n * n));
const squares = await lastValueFrom(createFlow().pipe(toArray()));
const collected = await collect(createFlow(), { partitions: 2 });
await checkPipeline(fc.integer(), distinct(), { numRuns: 3, seed: 1 });

console.log(JSON.stringify({ sums, squares, collected }));
