// More distinct keys than a `Map` can store. Each key occurs twice, at the maximum distance.
import { agg, aggregate, aggregateBy, distinct, job, map, range } from 'millrace';

export default job({
  name: 'many-keys',
  params: { operator: String, size: Number },
  flow: ({ operator, size }) => {
    const numbers = range(0, 2 * size);
    const getKey = (number: number) => `key-${number % size}`;
    if (operator === 'countDistinct') return numbers.pipe(aggregate({ keys: agg.countDistinct(getKey) }));
    const firstValues =
      operator === 'distinct'
        ? numbers.pipe(distinct(getKey))
        : numbers.pipe(
            aggregateBy(getKey, { first: agg.min((number) => number), records: agg.count() }),
            map(({ first, records }) => (records === 2 ? first : Infinity)),
          );
    return firstValues.pipe(aggregate({ keys: agg.count(), sum: agg.sum((first) => first) }));
  },
});
