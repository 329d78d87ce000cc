/** The order data of the formats section, and the DuckDB SQL that writes and reads it in each format. */

import { mkdirSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { zipSync } from 'fflate';
import { quoteSqlString } from './duckdb.mjs';

export const buildOrdersSql = (rowCount) => `(SELECT range::INTEGER AS id, (range * 7919 % 100003)::INTEGER AS customer,
  (range * 31 % 40000) / 4 AS price, ['Lisbon', 'Oslo', 'Nairobi', 'Montevideo', 'Osaka'][range % 5 + 1] AS city,
  'parcel ' || (range * 7919 % 1000003) || ' left at the door' AS note FROM range(${rowCount}))`;

const COLUMNS = "columns = {id: 'INTEGER', customer: 'INTEGER', price: 'DOUBLE', city: 'VARCHAR', note: 'VARCHAR'}";
const TOTALS = 'count(*) AS rows, sum(length(city) + length(note)) AS letters, sum(id + customer + price) AS total';

export const FORMATS = {
  csv: {
    copy: 'FORMAT csv',
    buildScanSql: (path) => `read_csv(${path}, header = true, auto_detect = false, ${COLUMNS})`,
  },
  ndjson: { copy: 'FORMAT json', buildScanSql: (path) => `read_ndjson(${path}, ${COLUMNS})` },
  parquet: { copy: 'FORMAT parquet', buildScanSql: (path) => `read_parquet(${path})` },
  lines: {
    copy: 'FORMAT csv, HEADER false',
    buildScanSql: (path) => `read_csv(${path}, header = false, auto_detect = false, columns = {note: 'VARCHAR'})`,
    select: 'note',
    totals: 'count(*) AS rows, sum(length(note)) AS letters',
  },
};

export const buildTotalsSql = (format, table) => `SELECT ${FORMATS[format].totals ?? TOTALS} FROM ${table}`;
export const buildScanSql = (format, path) => FORMATS[format].buildScanSql(quoteSqlString(path));

export function buildCopySql(format, table, path, extraOptions = '') {
  const { select = '*', copy } = FORMATS[format];
  return `COPY (SELECT ${select} FROM ${table}) TO ${quoteSqlString(path)} (${copy}${extraOptions})`;
}

export const createZipFile = (inputPath, outputPath) =>
  writeFileSync(outputPath, zipSync({ 'orders.csv': readFileSync(inputPath) }, { level: 1 }));

/** Distributes the rows of the CSV file `inputPath` over `fileCount` files in `directory`. */
export function splitCsvFile(inputPath, directory, fileCount) {
  const [header, ...lines] = readFileSync(inputPath, 'utf8').trimEnd().split('\n');
  mkdirSync(directory);
  for (let i = 0; i < fileCount; i++) {
    const fileLines = lines.slice(
      Math.floor((i * lines.length) / fileCount),
      Math.floor(((i + 1) * lines.length) / fileCount),
    );
    writeFileSync(join(directory, `${i}.csv`), `${[header, ...fileLines].join('\n')}\n`);
  }
}

const replaceNoteColumn = (orders, note) => `(SELECT * REPLACE (${note} AS note) FROM ${orders})`;
const buildTextCopySql = (orders, line, path) =>
  `COPY (SELECT ${line} FROM ${orders}) TO ${quoteSqlString(path)} (FORMAT csv, HEADER false, QUOTE '', ESCAPE '', DELIMITER '\t')`;
const addNonAsciiNotes = (orders) =>
  replaceNoteColumn(orders, "replace(note, 'left at the door', 'laissé à côté 玄関')");
const addQuotedNotes = (orders) => replaceNoteColumn(orders, `replace(note, 'at the door', 'at "the door", again')`);

/** Inputs that bypass the parsers' fast path. `buildTableSql` selects the values, and `buildWriteSql` writes them. */
export const IRREGULAR_INPUTS = [
  {
    name: 'CSV, every cell quoted',
    format: 'csv',
    buildTableSql: addQuotedNotes,
    buildWriteSql: (table, path) => buildCopySql('csv', table, path, ', FORCE_QUOTE *'),
  },
  { name: 'CSV, non-ASCII', format: 'csv', buildTableSql: addNonAsciiNotes },
  {
    name: 'CSV, irregular: some cells quoted, with line breaks',
    format: 'csv',
    buildTableSql: (orders) =>
      replaceNoteColumn(
        orders,
        `CASE hash(id) % 4 WHEN 0 THEN note || chr(10) || 'ring' WHEN 1 THEN 'a, "b"' ELSE note END`,
      ),
  },
  { name: 'NDJSON, escaped quotes', format: 'ndjson', buildTableSql: addQuotedNotes },
  { name: 'NDJSON, non-ASCII', format: 'ndjson', buildTableSql: addNonAsciiNotes },
  {
    name: 'NDJSON, irregular: fields reordered, added and nested',
    format: 'ndjson',
    buildTableSql: (orders) => orders,
    buildWriteSql: (table, path) =>
      buildTextCopySql(
        table,
        `CASE hash(id) % 3 WHEN 0 THEN to_json({id: id, customer: customer, price: price, city: city, note: note})
          WHEN 1 THEN to_json({note: note, city: city, id: id, price: price, customer: customer, gift: true})
          ELSE to_json({id: id, tags: ['a', 'b'], customer: customer, price: price, city: city, note: note}) END`,
        path,
      ),
  },
];
