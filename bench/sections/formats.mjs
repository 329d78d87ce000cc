/** Times reading and writing each format against DuckDB, and the cost of irregular text. DuckDB verifies all output. */
import { deepStrictEqual } from 'node:assert';
import { mkdirSync, rmSync, statSync } from 'node:fs';
import { join } from 'node:path';
import { runWithDuckdb } from '../harness/duckdb.mjs';
import {
  buildCopySql,
  buildOrdersSql,
  buildScanSql,
  buildTotalsSql,
  createZipFile,
  FORMATS,
  IRREGULAR_INPUTS,
  splitCsvFile,
} from '../harness/format-data.mjs';
import { formatRatio, formatSeconds, formatTargetStatus } from '../harness/measurements.mjs';
import { measureInterleaved } from '../harness/millrace.mjs';
import { resolveProjectPath } from '../harness/paths.mjs';
import { runProcess } from '../harness/process.mjs';

const ROW_COUNT = 1_000_000;
const SMALL_FILE_COUNT = 10_000;
const MAX_COST = 2.5;
const FILES = [
  { name: 'CSV', format: 'csv', file: 'orders.csv' },
  { name: 'NDJSON', format: 'ndjson', file: 'orders.ndjson' },
  { name: 'Lines', format: 'lines', file: 'orders.txt' },
  { name: 'CSV, .gz', format: 'csv', file: 'orders.csv.gz' },
  { name: 'CSV, .zst', format: 'csv', file: 'orders.csv.zst' },
  { name: 'Parquet', format: 'parquet', file: 'orders.parquet' },
];

async function measureCases(cases, measureCase) {
  const rows = [];
  for (const benchmarkCase of cases) {
    const measurements = await measureCase(benchmarkCase).catch((error) => ({ error: error.message }));
    rows.push({ name: benchmarkCase.name, ...measurements });
  }
  return rows;
}

function runJob({ directory }, job, params) {
  const args = Object.entries(params).flatMap(([name, value]) => ['-p', `${name}=${value}`]);
  const file = resolveProjectPath(`bench/extra-jobs/${job}.ts`);
  return runProcess(process.execPath, [resolveProjectPath('dist/cli.cjs'), 'run', file, ...args], { cwd: directory });
}

/** Creates a candidate that reads `input` and verifies that its totals equal those of `table`. */
async function createReadRunner(context, format, input, table) {
  const [totals] = await context.runQuery(buildTotalsSql(format, table));
  const expected = Object.fromEntries(Object.entries(totals).map(([name, value]) => [name, Number(value)]));
  return async () => {
    const { seconds, stdout } = await runJob(context, 'read-format', { format, input });
    deepStrictEqual(JSON.parse(stdout), expected);
    return { seconds };
  };
}

const createQueryRunner = (context, sql) => async () => {
  const startedMs = performance.now();
  await context.runQuery(sql);
  return { seconds: (performance.now() - startedMs) / 1000 };
};

async function compareWithDuckdb(context, runMillrace, sql) {
  const [millrace, duckdb] = await measureInterleaved(
    context.runs,
    sql ? [runMillrace, createQueryRunner(context, sql)] : [runMillrace],
  );
  return { millrace, duckdb, speed: duckdb && duckdb.medianSeconds / millrace.medianSeconds };
}

async function measureReads(context) {
  const { directory, orders, scale } = context;
  const fileCount = Math.ceil(SMALL_FILE_COUNT * Math.min(1, scale));
  for (const { format, file } of FILES) await context.runQuery(buildCopySql(format, orders, join(directory, file)));
  createZipFile(join(directory, 'orders.csv'), join(directory, 'orders.zip'));
  splitCsvFile(join(directory, 'orders.csv'), join(directory, 'small'), fileCount);
  const extraCases = [
    { name: 'CSV, .zip', format: 'csv', file: 'orders.zip', isMillraceOnly: true },
    { name: `CSV, ${fileCount} small files`, format: 'csv', file: 'small/*.csv' },
  ];
  return measureCases([...FILES, ...extraCases], async ({ format, file, isMillraceOnly }) => {
    const input = join(directory, file);
    const sql = isMillraceOnly ? undefined : buildTotalsSql(format, buildScanSql(format, input));
    return compareWithDuckdb(context, await createReadRunner(context, format, input, orders), sql);
  });
}

function measureWrites(context) {
  return measureCases(FILES, async ({ format, file }) => {
    const output = join(context.directory, `millrace-${file}`);
    const computeDigest = (table) =>
      context.runQuery(
        `SELECT count(*), sum(hash(row)) FROM (SELECT ${FORMATS[format].select ?? '*'} FROM ${table}) row`,
      );
    const expected = await computeDigest(context.orders);
    const runMillrace = async () => {
      const { seconds } = await runJob(context, 'write-format', { format, rows: context.rows, output });
      deepStrictEqual(await computeDigest(buildScanSql(format, output)), expected);
      rmSync(output);
      return { seconds };
    };
    return compareWithDuckdb(
      context,
      runMillrace,
      buildCopySql(format, context.orders, join(context.directory, `duckdb-${file}`)),
    );
  });
}

/** Subtracts start-up time from both measurements, since it would mask the difference. */
async function measureIrregularInputs(context, format) {
  const cases = IRREGULAR_INPUTS.filter((benchmarkCase) => benchmarkCase.format === format);
  const inputs = [{ buildTableSql: () => buildOrdersSql(1) }, { buildTableSql: (orders) => orders }, ...cases];
  const paths = inputs.map((_, i) => join(context.directory, `input-${i}.${format}`));
  const candidates = [];
  for (const [
    i,
    { buildTableSql, buildWriteSql = (sourceTable, path) => buildCopySql(format, sourceTable, path) },
  ] of inputs.entries()) {
    await context.runQuery(buildWriteSql(buildTableSql(context.orders), paths[i]));
    candidates.push(await createReadRunner(context, format, paths[i], buildTableSql(context.orders)));
  }
  const timings = await measureInterleaved(context.runs, candidates);
  const [startup, clean] = timings;
  const computeNsPerByte = (i) => ((timings[i].medianSeconds - startup.medianSeconds) * 1e9) / statSync(paths[i]).size;
  return cases.map(({ name }, i) => {
    const [cleanNs, irregularNs] = [computeNsPerByte(1), computeNsPerByte(i + 2)];
    // At a small scale, the read time is below the variation in start-up time and may be negative.
    const cost = cleanNs > 0 && irregularNs > 0 ? irregularNs / cleanNs : null;
    return {
      name,
      startup,
      clean,
      irregular: timings[i + 2],
      cleanNs,
      irregularNs,
      cost,
      isMet: cost && cost <= MAX_COST,
    };
  });
}

const COMPARISON_COLUMNS = {
  Format: (row) => row.name,
  Millrace: (row) => formatSeconds(row.millrace.medianSeconds),
  DuckDB: (row) => (row.duckdb ? formatSeconds(row.duckdb.medianSeconds) : 'n/a'),
  'Speed against DuckDB': (row) => (row.duckdb ? formatRatio(row.speed) : 'n/a'),
};

const PER_BYTE_COLUMNS = {
  Input: (row) => row.name,
  'Clean, per byte': (row) => `${row.cleanNs.toFixed(1)} ns`,
  'Irregular, per byte': (row) => `${row.irregularNs.toFixed(1)} ns`,
  Cost: (row) => (row.cost ? formatRatio(row.cost) : 'n/a'),
  [`At most ${MAX_COST}×`]: (row) => formatTargetStatus(row.isMet),
};

async function measureFormats({ tempDirectory, runs, scale }, { runQuery, version }) {
  const rows = Math.ceil(ROW_COUNT * scale);
  const context = {
    directory: join(tempDirectory, 'formats'),
    runs,
    scale,
    rows,
    orders: buildOrdersSql(rows),
    runQuery,
  };
  mkdirSync(context.directory);
  console.error('Timing the formats');
  try {
    return {
      title: `reading ${rows} orders, beside DuckDB ${version}`,
      columns: COMPARISON_COLUMNS,
      rows: await measureReads(context),
      more: [
        { title: 'writing them as one file', columns: COMPARISON_COLUMNS, rows: await measureWrites(context) },
        {
          title: 'irregular text against clean text, without start-up',
          columns: PER_BYTE_COLUMNS,
          rows: [
            ...(await measureIrregularInputs(context, 'csv')),
            ...(await measureIrregularInputs(context, 'ndjson')),
          ],
        },
      ],
    };
  } finally {
    rmSync(context.directory, { recursive: true, force: true });
  }
}

export const runFormatsSection = (bench) => runWithDuckdb((duckdb) => measureFormats(bench, duckdb));
