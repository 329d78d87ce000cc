/** Maps each Millrace operator to the RxJS operators that it can replace with parallel, bounded-memory execution. */
const RXJS_EQUIVALENTS: Record<string, string[]> = {
  map: ['map', 'pluck', 'mapTo'],
  filter: ['filter'],
  tap: ['tap'],
  take: ['take', 'first'],
  flatMap: ['mergeAll', 'concatAll'],
  aggregate: ['reduce', 'count', 'min', 'max'],
  'aggregate, sortBy or batch': ['toArray'],
  perKey: ['scan', 'pairwise', 'distinctUntilChanged'],
  'aggregateBy or perKey': ['groupBy'],
  mergeMap: ['mergeMap'],
  concatMap: ['concatMap'],
  distinct: ['distinct'],
  batch: ['bufferCount', 'bufferTime'],
};

export function getParallelAlternative(rxjsName: string | undefined): string | undefined {
  const [alternative] = Object.entries(RXJS_EQUIVALENTS).find(([, names]) => names.includes(rxjsName as string)) ?? [];
  return alternative && `Millrace's ${alternative}`;
}
