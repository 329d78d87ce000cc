/** One flow per kind, for all interfaces. `input` is the main file or '-'; `data` is the other files' directory. */
import {
  agg,
  aggregateBy,
  filter,
  flatMap,
  join,
  map,
  mergeMap,
  readCsv,
  readNdjson,
  readParquet,
  writeParquet,
} from 'millrace';
import { SENSORS } from './sensors.mjs';
import { createSwingOperators, fetchTaxRate, sumSensors } from './shared.mjs';

export const FLOWS = {
  'long-keys': ({ input }) =>
    readCsv(input, { columns: { url: 'string', ms: 'number' } }).pipe(
      aggregateBy((visit) => visit.url, { visits: agg.count(), slowest: agg.max((visit) => visit.ms) }),
    ),

  'array-keys': ({ input }) =>
    readCsv(input, { columns: { country: 'string', channel: 'string', day: 'string', cents: 'number' } }).pipe(
      aggregateBy((order) => [order.country, order.channel, order.day], {
        orders: agg.count(),
        cents: agg.sum((order) => order.cents),
      }),
    ),

  'distinct-keys': ({ input }) =>
    readCsv(input, { columns: { id: 'string', cents: 'number' } }).pipe(
      aggregateBy((payment) => payment.id, { payments: agg.count(), cents: agg.sum((payment) => payment.cents) }),
      filter(({ payments, cents }) => payments > 1 || cents >= 49_000),
    ),

  'hot-key': ({ input }) =>
    readCsv(input, { columns: { account: 'string', payer: 'number', cents: 'number' } }).pipe(
      aggregateBy((payment) => payment.account, {
        payers: agg.countDistinct((payment) => payment.payer),
        cents: agg.sum((payment) => payment.cents),
      }),
    ),

  columns: ({ input }) =>
    readCsv(input, {
      columns: { site: 'string', ...Object.fromEntries(SENSORS.map((name) => [name, 'number'])) },
    }).pipe(aggregateBy((reading) => reading.site, { readings: agg.count(), total: agg.sum(sumSensors) })),

  nested: ({ input }) =>
    readNdjson(input).pipe(
      filter((event) => event.type === 'purchase'),
      flatMap((event) =>
        event.items.map((item) => ({
          id: event.id,
          country: event.user.address?.country ?? 'unknown',
          sku: item.sku,
          isGift: item.options?.gift ?? false,
        })),
      ),
    ),

  'non-ascii': ({ input }) =>
    readCsv(input, { columns: { id: 'number', city: 'string', stars: 'number', text: 'string' } }).pipe(
      filter((review) => review.stars >= 4 && review.text.includes('доставка')),
      map((review) => ({ id: review.id, city: review.city, text: review.text.replaceAll(' — ', '。') })),
    ),

  gzip: ({ input }) =>
    readNdjson(input).pipe(
      filter((order) => order.channel !== 'phone'),
      aggregateBy((order) => order.day, { revenue: agg.sum((order) => order.quantity * order.cents) }),
    ),

  parquet: ({ input, out }) =>
    readParquet(input, { columns: ['customer_id', 'country', 'channel', 'day', 'quantity', 'cents'] }).pipe(
      filter((order) => order.channel !== 'phone'),
      map(({ customer_id, country, day, quantity, cents }) => ({ customer_id, country, day, total: quantity * cents })),
      writeParquet(out),
    ),

  'three-way': ({ input, data }) =>
    readCsv(input, { columns: { customer_id: 'number', product_id: 'number', cents: 'number' } }).pipe(
      join(readCsv(`${data}/customers.csv`, { columns: { customer_id: 'number', segment: 'string' } }), {
        on: [(order) => order.customer_id, (customer) => customer.customer_id],
      }),
      join(readCsv(`${data}/products.csv`, { columns: { product_id: 'number', category: 'string' } }), {
        on: [([order]) => order.product_id, (product) => product.product_id],
      }),
      aggregateBy(([[, customer], product]) => [customer.segment, product.category], {
        cents: agg.sum(([[order]]) => order.cents),
      }),
    ),

  'rxjs-operators': ({ input }) => readCsv(input, { columns: { cents: 'number' } }).pipe(...createSwingOperators()),

  async: ({ input }) =>
    readCsv(input, { columns: { country: 'string', cents: 'number' } }).pipe(
      mergeMap(
        async (order) => ({ country: order.country, tax: order.cents * (await fetchTaxRate(order.country)) }),
        16,
      ),
      aggregateBy((order) => order.country, { tax: agg.sum((order) => order.tax) }),
    ),
};
