/**
 * The job kinds. `files[0]` is the main input, and `buildSql` receives all `files`, quoted. Result order is ignored
 * unless `isOrdered` is set. A kind with `writesParquet` writes a file instead of results, and cannot read a stream.
 */
import { SENSORS } from './sensors.mjs';

const EVENT_COLUMNS = `{ id: 'BIGINT', type: 'VARCHAR', "user": 'STRUCT(address STRUCT(country VARCHAR))',
  items: 'STRUCT(sku VARCHAR, options STRUCT(gift BOOLEAN))[]' }`;

export const KINDS = [
  {
    name: 'long-keys',
    files: ['visits.csv'],
    buildSql: (visits) => `SELECT url AS key, count(*) AS visits, max(ms) AS slowest FROM ${visits} GROUP BY url`,
  },
  {
    name: 'array-keys',
    files: ['orders.csv'],
    buildSql: (
      orders,
    ) => `SELECT [country, channel, day::VARCHAR] AS key, count(*) AS orders, sum(cents)::BIGINT AS cents
      FROM ${orders} GROUP BY country, channel, day`,
  },
  {
    name: 'distinct-keys',
    files: ['payments.csv'],
    buildSql: (
      payments,
    ) => `FROM (SELECT id AS key, count(*) AS payments, sum(cents)::BIGINT AS cents FROM ${payments} GROUP BY id)
      WHERE payments > 1 OR cents >= 49000`,
  },
  {
    name: 'hot-key',
    files: ['payments.csv'],
    buildSql: (payments) => `SELECT account AS key, count(DISTINCT payer) AS payers, sum(cents)::BIGINT AS cents
      FROM ${payments} GROUP BY account`,
  },
  {
    name: 'columns',
    files: ['sensors.csv'],
    buildSql: (sensors) => `SELECT site AS key, count(*) AS readings, sum(${SENSORS.join(' + ')})::BIGINT AS total
      FROM read_csv(${sensors}, auto_detect = false, header = true,
        columns = { site: 'VARCHAR', ${SENSORS.map((name) => `${name}: 'INT'`)} }) GROUP BY site`,
  },
  {
    name: 'nested',
    files: ['events.ndjson'],
    isOrdered: true,
    buildSql: (events) => `SELECT id, coalesce("user".address.country, 'unknown') AS country, item.sku,
      coalesce(item.options.gift, false) AS isGift
      FROM (SELECT id, "user", unnest(items) AS item FROM read_ndjson(${events}, columns = ${EVENT_COLUMNS}) WHERE type = 'purchase')`,
  },
  {
    name: 'non-ascii',
    files: ['reviews.csv'],
    isOrdered: true,
    buildSql: (reviews) => `SELECT id, city, replace(text, ' — ', '。') AS text FROM ${reviews}
      WHERE stars >= 4 AND contains(text, 'доставка')`,
  },
  {
    name: 'gzip',
    files: ['orders.ndjson.gz'],
    buildSql: (orders) => `SELECT day AS key, sum(quantity * cents)::BIGINT AS revenue FROM ${orders}
      WHERE channel <> 'phone' GROUP BY day`,
  },
  {
    name: 'parquet',
    files: ['orders.parquet'],
    writesParquet: true,
    buildSql: (orders) =>
      `SELECT customer_id, country, day, quantity * cents AS total FROM ${orders} WHERE channel <> 'phone'`,
  },
  {
    name: 'three-way',
    files: ['orders.csv', 'customers.csv', 'products.csv'],
    buildSql: (orders, customers, products) => `SELECT [segment, category] AS key, sum(cents)::BIGINT AS cents
      FROM ${orders} JOIN ${customers} USING (customer_id) JOIN ${products} USING (product_id) GROUP BY segment, category`,
  },
  {
    name: 'rxjs-operators',
    files: ['orders.csv'],
    isOrdered: true,
    buildSql: (orders) => `WITH moves AS (SELECT cents - lag(cents) OVER () AS move FROM ${orders}),
      turns AS (FROM moves WHERE move IS NOT NULL QUALIFY (move > 0) IS DISTINCT FROM lag(move > 0) OVER ())
      SELECT block, sum(abs(move))::BIGINT AS swing FROM (SELECT (row_number() OVER () - 1) // 1000 AS block, move FROM turns)
      GROUP BY block ORDER BY block`,
  },
  { name: 'async', files: ['orders.csv'] },
];
