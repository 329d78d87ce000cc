/** Nexmark's queries over a stream of bids. Their definitions in SQL are in `oracle.mjs`. */
import { agg, aggregateBy, eventTime, type Flow, filter, flatMap, map, session, sliding, tumbling } from 'millrace';

export interface Bid {
  auction: number;
  bidder: number;
  price: number;
  dateTime: number;
}

const assignEventTime = (bids: Flow<Bid>) => bids.pipe(eventTime((bid) => bid.dateTime, { lateness: '4s' }));

/** Creates an aggregator that collects all records tied for the maximum of `getValue`. */
function createMaxAggregator<T>(getValue: (record: T) => number) {
  const mergeMaxima = (maxima: T[], candidates: T[]) => {
    if (maxima.length === 0 || candidates.length === 0) return [...maxima, ...candidates];
    const difference = getValue(candidates[0]) - getValue(maxima[0]);
    return difference > 0 ? candidates : difference < 0 ? maxima : [...maxima, ...candidates];
  };
  return agg.custom({
    seed: (): T[] => [],
    add: (maxima, record: T) => mergeMaxima(maxima, [record]),
    merge: mergeMaxima,
  });
}

export const QUERIES: Record<string, (bids: Flow<Bid>) => Flow<object>> = {
  /** Currency conversion. */
  q1: (bids) => bids.pipe(map((bid) => ({ ...bid, price: bid.price * 0.908 }))),

  /** Selection. */
  q2: (bids) =>
    bids.pipe(
      filter(({ auction }) => auction % 123 === 0),
      map(({ auction, price }) => ({ auction, price })),
    ),

  /** Hot items: the auctions with the most bids in a ten-second window that slides every two seconds. */
  q5: (bids) =>
    assignEventTime(bids).pipe(
      aggregateBy((bid) => bid.auction, { num: agg.count() }, { window: sliding('10s', '2s') }),
      map(({ key, start, num }) => ({ auction: key, start, num })),
      aggregateBy(
        ({ start }) => start,
        { hottest: createMaxAggregator(({ num }: { num: number; start: number }) => num) },
        { window: tumbling('2s') },
      ),
      flatMap(({ hottest }) => hottest),
    ),

  /** The highest bids in each ten-second tumbling window. */
  q7: (bids) =>
    assignEventTime(bids).pipe(
      aggregateBy(() => null, { highest: createMaxAggregator((bid: Bid) => bid.price) }, { window: tumbling('10s') }),
      flatMap(({ highest }) => highest),
    ),

  /** The number of bids in each user session. */
  q11: (bids) =>
    assignEventTime(bids).pipe(
      aggregateBy((bid) => bid.bidder, { bids: agg.count() }, { window: session('10s') }),
      map(({ key, bids, start, end }) => ({ bidder: key, bids, start, end })),
    ),
};
