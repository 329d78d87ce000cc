/** The input files, which DuckDB generates from hashes of the row number. */

import { existsSync, mkdirSync, renameSync } from 'node:fs';
import { join } from 'node:path';
import { quoteSqlString } from '../harness/duckdb.mjs';
import { SENSORS } from './sensors.mjs';

const buildRandomIntSql = (limit, salt) => `(hash(i || '${salt}') % ${limit})::INT`;
const buildRandomChoiceSql = (words, salt) =>
  `[${words.map((word) => `'${word}'`)}][1 + ${buildRandomIntSql(words.length, salt)}]`;
const buildRowsSql = (rowCount, select) => `SELECT ${select} FROM range(${rowCount}) t(i)`;

const COUNTRIES = 'US DE FR GB JP BR IN CA AU ES IT NL SE PL MX KR'.split(' ');
const PHRASES = [
  'très bon café',
  'schöne Größe, gerne wieder',
  'быстрая доставка',
  '配送が速かったです',
  '质量很好',
  'πολύ καλό προϊόν',
  'خدمة ممتازة',
  'would "buy" again 👍',
  'tệ quá',
  '배송이 빨라요',
];

const createOrdersInput = (rowCount) => (scaleCount) =>
  buildRowsSql(
    scaleCount(rowCount),
    `i AS id, ${buildRandomIntSql(scaleCount(200_000), 'c')} AS customer_id, ${buildRandomIntSql(scaleCount(20_000), 'p')} AS product_id,
    ${buildRandomChoiceSql(COUNTRIES, 'k')} AS country, ${buildRandomChoiceSql(['web', 'app', 'store', 'phone'], 'h')} AS channel,
    (DATE '2024-01-01' + ${buildRandomIntSql(365, 'd')})::VARCHAR AS day, 1 + ${buildRandomIntSql(9, 'q')} AS quantity, ${buildRandomIntSql(50_000, 'm')} AS cents`,
  );

const buildItemSql = (
  salt,
) => `json_merge_patch(json_object('sku', 'sku-' || ${buildRandomIntSql(5000, `s${salt}`)}, 'quantity', 1 + ${buildRandomIntSql(5, `q${salt}`)}),
  CASE WHEN ${buildRandomIntSql(3, `o${salt}`)} = 0 THEN json_object('options', json_object('gift', true)) ELSE '{}' END)`;
const userSql = `CASE ${buildRandomIntSql(3, 'u')} WHEN 0 THEN json_object('id', ${buildRandomIntSql(99_999, 'i')})
  ELSE json_object('id', ${buildRandomIntSql(99_999, 'i')}, 'address', json_object('country', ${buildRandomChoiceSql(COUNTRIES, 'k')}, 'zip', ${buildRandomIntSql(99_999, 'z')})) END`;
const eventSql = `CASE ${buildRandomIntSql(5, 't')}
  WHEN 0 THEN json_object('id', i, 'type', 'purchase', 'user', ${userSql}, 'items',
    CASE ${buildRandomIntSql(3, 'n')} WHEN 0 THEN json_array() WHEN 1 THEN json_array(${buildItemSql(1)}) ELSE json_array(${buildItemSql(1)}, ${buildItemSql(2)}) END)
  WHEN 1 THEN json_object('type', 'search', 'id', i, 'query', json_object('text', md5(i::VARCHAR), 'filters', ['new', 'sale']), 'user', NULL)
  WHEN 2 THEN json_object('id', i, 'type', 'error', 'extra', json_object('code_' || ${buildRandomIntSql(50, 'e')}, [[1, 2], [3]], 'trace', e'at a\\nat b'))
  ELSE json_object('id', i, 'user', ${userSql}, 'type', 'view', 'page', json_object('path', '/p/' || ${buildRandomIntSql(5000, 'p')}, 'ms', ${buildRandomIntSql(9000, 'm')} / 10)) END`;

/** Maps each file name to a function that returns the SQL for its rows. `scaleCount` scales a row count. */
const INPUTS = {
  'visits.csv': (scaleCount) =>
    buildRowsSql(
      scaleCount(1_500_000),
      `'https://shop.example.com/catalogue/garden-and-outdoors/products/' || md5(${buildRandomIntSql(scaleCount(100_000), 'u')}::VARCHAR)
      || '?utm_source=newsletter' AS url, ${buildRandomIntSql(3000, 'm')} AS ms`,
    ),
  'orders.csv': createOrdersInput(3_000_000),
  'orders.parquet': createOrdersInput(3_000_000),
  'customers.csv': (scaleCount) =>
    buildRowsSql(
      scaleCount(200_000),
      `i AS customer_id, ${buildRandomChoiceSql(['retail', 'trade', 'staff', 'partner'], 's')} AS segment`,
    ),
  'products.csv': (scaleCount) =>
    buildRowsSql(scaleCount(20_000), `i AS product_id, 'category-' || ${buildRandomIntSql(40, 'c')} AS category`),
  'payments.csv': (scaleCount) =>
    buildRowsSql(
      scaleCount(2_500_000),
      `md5(i::VARCHAR)[:20] AS id, 'account-' || CASE WHEN ${buildRandomIntSql(10, 'h')} > 0 THEN 0 ELSE ${buildRandomIntSql(scaleCount(20_000), 'a')} END AS account,
      ${buildRandomIntSql(scaleCount(100_000), 'p')} AS payer, ${buildRandomIntSql(50_000, 'm')} AS cents`,
    ),
  'sensors.csv': (scaleCount) =>
    buildRowsSql(
      scaleCount(120_000),
      `'site-' || ${buildRandomIntSql(100, 's')} AS site, ${SENSORS.map((name) => `${buildRandomIntSql(1000, name)} AS ${name}`)}`,
    ),
  'events.ndjson': (scaleCount) => buildRowsSql(scaleCount(1_200_000), eventSql),
  'reviews.csv': (scaleCount) =>
    buildRowsSql(
      scaleCount(1_500_000),
      `i AS id, ${buildRandomChoiceSql(['Zürich', 'São Paulo', '東京', 'Москва', 'Kraków', '서울'], 'c')} AS city, 1 + ${buildRandomIntSql(5, 's')} AS stars,
      concat_ws(' — ', ${['a', 'b', 'c'].map((salt) => buildRandomChoiceSql(PHRASES, salt))}) AS text`,
    ),
  'orders.ndjson.gz': createOrdersInput(1_000_000),
};

const COPY_OPTIONS = {
  'events.ndjson': "(FORMAT csv, HEADER false, QUOTE '', ESCAPE '', DELIMITER e'\\x01')",
  'orders.ndjson.gz': '(FORMAT json)',
};

/** Generates the missing `files` and returns their directory. Each file is renamed to its final path when complete. */
export async function ensureInputs({ workDirectory, runQuery }, files, scale) {
  const directory = join(workDirectory, `width-${Number(scale.toPrecision(12))}`);
  mkdirSync(directory, { recursive: true });
  for (const file of files.filter((name) => !existsSync(join(directory, name)))) {
    const partialPath = join(directory, `partial-${process.pid}-${file}`);
    const sql = INPUTS[file]((rowCount) => Math.ceil(rowCount * scale));
    await runQuery(`COPY (${sql}) TO ${quoteSqlString(partialPath)} ${COPY_OPTIONS[file] ?? ''}`);
    renameSync(partialPath, join(directory, file));
  }
  return directory;
}
