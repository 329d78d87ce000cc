// Visual MapReduce mode: MapReduce with labelled subtasks. One invoice is invalid and is written to the rejects file.
import { agg, aggregate, job, once, subtasks } from 'millrace';

const invoices = [
  { number: 1001, amount: '19.90' },
  { number: 1002, amount: '250.00' },
  { number: 1003, amount: 'twelve' },
  { number: 1004, amount: '7.35' },
];

function parseCents({ amount }: (typeof invoices)[number]): number {
  if (!/^\d+\.\d\d$/.test(amount)) throw new Error(`amount is "${amount}", expected a number with two decimal places.`);
  return Number(amount.replace('.', ''));
}

export default job({
  name: 'visual-map-reduce',
  flow: () =>
    once(() => invoices).pipe(
      subtasks(parseCents, { label: (invoice) => `invoice ${invoice.number}`, onFailure: 'reject' }),
      aggregate({ invoices: agg.count(), cents: agg.sum((cents) => cents) }),
    ),
});
