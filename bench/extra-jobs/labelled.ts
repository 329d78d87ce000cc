import { agg, aggregate, job, range, subtasks } from 'millrace';

async function checkOrderNumber(n: number): Promise<number> {
  if (n % 1000 === 0) throw new Error(`Order ${n} fails, as does every multiple of 1000.`);
  return n;
}

export default job({
  name: 'labelled',
  params: { count: 1_000_000 },
  flow: ({ count }) =>
    range(0, count).pipe(
      subtasks(checkOrderNumber, { label: (n) => `order ${n} of customer ${n % 9973}`, onFailure: 'reject' }),
      aggregate({ done: agg.count() }),
    ),
});
