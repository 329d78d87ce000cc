// An unused expect-error directive fails compilation, which verifies that none of these types has become `any`.
import { agg, aggregateBy, job, map, readCsv, readLines, run } from 'millrace';
import { collect } from 'millrace/testing';

const orders = readCsv('orders.csv', { columns: { customer: 'string', cents: 'number?' } });

// @ts-expect-error: there is no such column
orders.pipe(map((order) => order.euros));

// @ts-expect-error: the cell may be empty
orders.pipe(map((order) => order.cents.toFixed()));

const [total] = await collect(
  orders.pipe(aggregateBy((order) => order.customer, { cents: agg.sum((order) => order.cents) })),
);
total satisfies { key: string; cents: number };

// @ts-expect-error: there is no such aggregate
total.orders;

// @ts-expect-error: there is no such param
job({ name: 'lines', params: { input: String }, flow: ({ output }) => readLines(output) });

// @ts-expect-error: a number is not an input
readLines(1);

// @ts-expect-error: there is no such setting
run('sums.ts', { settings: { 'task.retrys': 1 } });
