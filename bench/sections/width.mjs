/** Runs many kinds of job through every interface, compared with plain RxJS and DuckDB. All outputs must be equal. */
import { createHash } from 'node:crypto';
import { readFileSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { runWithCluster } from '../harness/cluster.mjs';
import { quoteSqlString, runWithDuckdb } from '../harness/duckdb.mjs';
import { formatSeconds, formatTargetStatus, summarizeTimings } from '../harness/measurements.mjs';
import { ensureInputs } from '../width/inputs.mjs';
import { JOB, runPlainRxjs } from '../width/interfaces.mjs';

const SMALL_SCALE = 0.001;
const MAX_DUCKDB_TIME_RATIO = 4;

/** Returns a digest that is equal for equal outputs. Deletes the file `out`. */
async function computeDigest({ runQuery }, kind, { stdout, out }) {
  try {
    if (kind.writesParquet) {
      const [{ rows, hash }] =
        await runQuery(`SELECT count(*) AS rows, sum(hash(n, customer_id::BIGINT, country, day, total::BIGINT)) AS hash
        FROM (SELECT row_number() OVER () AS n, * FROM ${quoteSqlString(out)})`);
      return `${rows} rows with the hash ${hash}`;
    }
    const lines = (stdout ?? readFileSync(out, 'utf8')).split('\n');
    if (!kind.isOrdered) lines.sort();
    return `${lines.length - 1} rows with the hash ${createHash('sha1').update(lines.join('\n')).digest('hex')}`;
  } finally {
    rmSync(out, { force: true });
  }
}

async function runDuckdb({ runQuery }, { data, out }, kind) {
  const sql = kind.buildSql(...kind.files.map((file) => quoteSqlString(join(data, file))));
  const startedMs = performance.now();
  await runQuery(`COPY (${sql}) TO ${quoteSqlString(out)} (FORMAT ${kind.writesParquet ? 'parquet' : 'json'})`);
  return { seconds: (performance.now() - startedMs) / 1000 };
}

/** Returns each candidate's timing by name. Runs are interleaved. If `isLarge`, plain RxJS runs only once. */
async function measureKind(context, kind, isLarge) {
  const data = await ensureInputs(context, kind.files, context.scale * (isLarge ? 1 : SMALL_SCALE));
  const out = join(context.tempDirectory, kind.writesParquet ? 'width.parquet' : 'width.ndjson');
  const params = { kind: kind.name, input: join(data, kind.files[0]), data, out };
  const candidates = [
    ...(kind.buildSql ? [{ name: 'duckdb', run: runDuckdb, warmUps: 1 }] : []),
    { name: 'plain', run: runPlainRxjs, runs: isLarge ? 1 : context.runs },
    ...context.interfaces
      .filter(({ needsServer }) => !(needsServer && kind.writesParquet))
      .map((entry) => ({ ...entry, warmUps: entry.needsServer && !isLarge ? 1 : 0 })),
  ].map((candidate) => ({ runs: context.runs, warmUps: 0, seconds: [], ...candidate }));

  let expected;
  for (let round = -1; round < context.runs; round++) {
    for (const { name, run, seconds } of candidates.filter(({ warmUps, runs }) => round >= -warmUps && round < runs)) {
      const result = await run(context, params, kind);
      const digest = await computeDigest(context, kind, { ...result, out });
      expected ??= { name, digest };
      if (digest !== expected.digest)
        throw new Error(`${name} returned ${digest}, but ${expected.name} returned ${expected.digest}.`);
      if (round >= 0) seconds.push(result.seconds);
    }
  }
  return Object.fromEntries(candidates.map(({ name, seconds }) => [name, summarizeTimings(seconds)]));
}

async function measureKinds(context, isLarge) {
  const rows = [];
  for (const kind of context.kinds) {
    console.error(`Timing ${kind.name}, ${isLarge ? 'large' : 'small'}`);
    const measurements = await measureKind(context, kind, isLarge).catch((error) => ({ error: error.message }));
    rows.push({ name: kind.name, ...measurements });
  }
  return rows;
}

function createColumns(interfaces, hasTargets) {
  const createTimeColumn = (name) => (row) => (row[name] ? formatSeconds(row[name].medianSeconds) : '–');
  const createRatioColumn = (peer, maxRatio) => (row) => {
    const measuredInterfaces = interfaces.filter(({ name }) => row[name]);
    if (!row[peer] || measuredInterfaces.length === 0) return '–';
    const worstRatio =
      Math.max(...measuredInterfaces.map(({ name }) => row[name].medianSeconds)) / row[peer].medianSeconds;
    return `${worstRatio.toFixed(2)}×, ${formatTargetStatus(worstRatio <= maxRatio)}`;
  };
  return {
    Kind: (row) => row.name,
    ...Object.fromEntries(interfaces.map(({ name, heading }) => [heading, createTimeColumn(name)])),
    'Plain RxJS': createTimeColumn('plain'),
    DuckDB: createTimeColumn('duckdb'),
    ...(hasTargets && {
      'Slowest ÷ RxJS, at most 1×': createRatioColumn('plain', 1),
      [`Slowest ÷ DuckDB, at most ${MAX_DUCKDB_TIME_RATIO}×`]: createRatioColumn('duckdb', MAX_DUCKDB_TIME_RATIO),
    }),
  };
}

export const runWidthSection = (bench) =>
  runWithDuckdb(({ runQuery, version }) =>
    runWithCluster(bench, async ({ startServer, deployJob, token }) => {
      const context = { ...bench, runQuery };
      if (bench.interfaces.some(({ needsServer }) => needsServer)) {
        context.server = { ...(await startServer()), token };
        await deployJob(JOB);
      }
      // The small inputs run first to warm up the server for the large inputs.
      const smallRows = await measureKinds(context, false);
      return {
        title: `kinds of job through each interface, on large input, beside DuckDB ${version}`,
        columns: createColumns(bench.interfaces, true),
        rows: await measureKinds(context, true),
        more: [{ title: 'on a thousandth of that', columns: createColumns(bench.interfaces, false), rows: smallRows }],
      };
    }),
  );
