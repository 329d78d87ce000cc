/** Implements each job kind in plain RxJS. Usage: `plain.mjs PARAMS`, where PARAMS is JSON. */
import { createReadStream } from 'node:fs';
import { createRequire } from 'node:module';
import { createInterface } from 'node:readline';
import { createGunzip } from 'node:zlib';
import * as rx from 'rxjs';
import { SENSORS } from './sensors.mjs';
import { createPrinter, createSwingOperators, fetchTaxRate, sumSensors } from './shared.mjs';

const observeEvents = (emitter, eventName, endEventName) =>
  rx.fromEvent(emitter, eventName).pipe(rx.takeUntil(rx.fromEvent(emitter, endEventName)));
const readLines = (input) => observeEvents(createInterface({ input, crlfDelay: Infinity }), 'line', 'close');
const readNdjson = (input) => readLines(input).pipe(rx.map((line) => JSON.parse(line)));

/** Reads a CSV file without quoted cells, for which `split` is correct and several times as fast as csv-parse. */
const readCsv = (path, toRecord) =>
  readLines(createReadStream(path)).pipe(
    rx.skip(1),
    rx.map((line) => toRecord(line.split(','))),
  );

const readOrders = (path) =>
  readCsv(path, ([, customer, product, country, channel, day, , cents]) => ({
    customer_id: Number(customer),
    product_id: Number(product),
    country,
    channel,
    day,
    cents: Number(cents),
  }));
const readPayments = (path) =>
  readCsv(path, ([id, account, payer, cents]) => ({ id, account, payer: Number(payer), cents: Number(cents) }));
const loadLookupTable = (path) =>
  rx
    .lastValueFrom(readCsv(path, ([id, value]) => [Number(id), value]).pipe(rx.toArray()))
    .then((pairs) => new Map(pairs));

function aggregateByKey(getKey, createGroup, addRecord) {
  return rx.pipe(
    rx.reduce((groups, record) => {
      const key = getKey(record);
      const keyText = Array.isArray(key) ? key.join('|') : key;
      let group = groups.get(keyText);
      if (!group) {
        group = createGroup(key);
        groups.set(keyText, group);
      }
      addRecord(group, record);
      return groups;
    }, new Map()),
    rx.mergeMap((groups) => groups.values()),
  );
}

const PROGRAMS = {
  'long-keys': ({ input }) =>
    readCsv(input, ([url, ms]) => ({ url, ms: Number(ms) })).pipe(
      aggregateByKey(
        (visit) => visit.url,
        (key) => ({ key, visits: 0, slowest: 0 }),
        (group, visit) => {
          group.visits++;
          group.slowest = Math.max(group.slowest, visit.ms);
        },
      ),
    ),

  'array-keys': ({ input }) =>
    readOrders(input).pipe(
      aggregateByKey(
        (order) => [order.country, order.channel, order.day],
        (key) => ({ key, orders: 0, cents: 0 }),
        (group, order) => {
          group.orders++;
          group.cents += order.cents;
        },
      ),
    ),

  'distinct-keys': ({ input }) =>
    readPayments(input).pipe(
      aggregateByKey(
        (payment) => payment.id,
        (key) => ({ key, payments: 0, cents: 0 }),
        (group, payment) => {
          group.payments++;
          group.cents += payment.cents;
        },
      ),
      rx.filter(({ payments, cents }) => payments > 1 || cents >= 49_000),
    ),

  'hot-key': ({ input }) =>
    readPayments(input).pipe(
      aggregateByKey(
        (payment) => payment.account,
        (key) => ({ key, payers: new Set(), cents: 0 }),
        (group, payment) => {
          group.payers.add(payment.payer);
          group.cents += payment.cents;
        },
      ),
      rx.map(({ key, payers, cents }) => ({ key, payers: payers.size, cents })),
    ),

  columns: ({ input }) =>
    readCsv(input, (cells) => {
      const reading = { site: cells[0] };
      for (let i = 0; i < SENSORS.length; i++) reading[SENSORS[i]] = Number(cells[i + 1]);
      return reading;
    }).pipe(
      aggregateByKey(
        (reading) => reading.site,
        (key) => ({ key, readings: 0, total: 0 }),
        (group, reading) => {
          group.readings++;
          group.total += sumSensors(reading);
        },
      ),
    ),

  nested: ({ input }) =>
    readNdjson(createReadStream(input)).pipe(
      rx.filter((event) => event.type === 'purchase'),
      rx.mergeMap((event) =>
        event.items.map((item) => ({
          id: event.id,
          country: event.user.address?.country ?? 'unknown',
          sku: item.sku,
          isGift: item.options?.gift ?? false,
        })),
      ),
    ),

  'non-ascii': ({ input }) => {
    const { parse } = createRequire(import.meta.url)('csv-parse');
    return observeEvents(createReadStream(input).pipe(parse({ columns: true })), 'data', 'end').pipe(
      rx.filter((review) => Number(review.stars) >= 4 && review.text.includes('доставка')),
      rx.map((review) => ({ id: Number(review.id), city: review.city, text: review.text.replaceAll(' — ', '。') })),
    );
  },

  gzip: ({ input }) =>
    readNdjson(createReadStream(input).pipe(createGunzip())).pipe(
      rx.filter((order) => order.channel !== 'phone'),
      aggregateByKey(
        (order) => order.day,
        (key) => ({ key, revenue: 0 }),
        (group, order) => {
          group.revenue += order.quantity * order.cents;
        },
      ),
    ),

  async parquet({ input, out }) {
    const { asyncBufferFromFile, parquetReadObjects } = await import('hyparquet');
    const { parquetWriteFile } = await import('hyparquet-writer');
    const columns = ['customer_id', 'country', 'channel', 'day', 'quantity', 'cents'];
    const types = { customer_id: 'INT32', country: 'STRING', day: 'STRING', total: 'INT32' };
    return rx.from(await parquetReadObjects({ file: await asyncBufferFromFile(input), columns })).pipe(
      rx.filter((order) => order.channel !== 'phone'),
      rx.map(({ customer_id, country, day, quantity, cents }) => ({
        customer_id,
        country,
        day,
        total: quantity * cents,
      })),
      rx.toArray(),
      rx.tap((rows) => {
        const columnData = Object.entries(types).map(([name, type]) => ({
          name,
          type,
          data: rows.map((row) => row[name]),
        }));
        parquetWriteFile({ filename: out, columnData });
      }),
      rx.ignoreElements(),
    );
  },

  async 'three-way'({ input, data }) {
    const segments = await loadLookupTable(`${data}/customers.csv`);
    const categories = await loadLookupTable(`${data}/products.csv`);
    return readOrders(input).pipe(
      rx.map((order) => ({
        segment: segments.get(order.customer_id),
        category: categories.get(order.product_id),
        cents: order.cents,
      })),
      rx.filter(({ segment, category }) => segment !== undefined && category !== undefined),
      aggregateByKey(
        (sale) => [sale.segment, sale.category],
        (key) => ({ key, cents: 0 }),
        (group, sale) => {
          group.cents += sale.cents;
        },
      ),
    );
  },

  'rxjs-operators': ({ input }) => readOrders(input).pipe(...createSwingOperators()),

  async: ({ input }) =>
    readOrders(input).pipe(
      rx.mergeMap(
        async (order) => ({ country: order.country, tax: order.cents * (await fetchTaxRate(order.country)) }),
        16,
      ),
      aggregateByKey(
        (order) => order.country,
        (key) => ({ key, tax: 0 }),
        (group, order) => {
          group.tax += order.tax;
        },
      ),
    ),
};

const params = JSON.parse(process.argv[2]);
const { printRecord, flushOutput } = createPrinter();
await (await PROGRAMS[params.kind](params)).forEach(printRecord);
flushOutput();
