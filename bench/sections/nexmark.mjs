/** Runs five Nexmark queries as checkpointed streams, from a file to a directory. DuckDB verifies all output. */
import { rmSync } from 'node:fs';
import { join } from 'node:path';
import { formatCount, formatSeconds } from '../harness/measurements.mjs';
import { measureInterleaved } from '../harness/millrace.mjs';
import { resolveProjectPath } from '../harness/paths.mjs';
import { runProcess } from '../harness/process.mjs';
import { measureWorkloads } from '../harness/workloads.mjs';

const BID_COUNT = 1_000_000;
const BIDS_PER_SECOND = 2000;
const MAX_RUNS = 3;

export async function runNexmarkSection({ tempDirectory, runs, scale }) {
  const { openOracle, SQL } = await import('../nexmark/oracle.mjs');
  const bidCount = Math.ceil(BID_COUNT * scale);
  const [bids, out] = [join(tempDirectory, 'bids.ndjson'), join(tempDirectory, 'nexmark')];
  const oracle = await openOracle(bids, bidCount, BIDS_PER_SECOND);
  const queries = Object.keys(SQL).map((name) => ({ name }));
  const rows = await measureWorkloads(queries, async ({ name }) => {
    const params = Object.entries({ query: name, bids, out }).flatMap((param) => ['-p', param.join('=')]);
    const args = [resolveProjectPath('dist/cli.cjs'), 'run', resolveProjectPath('bench/nexmark/job.ts'), ...params];
    let resultCount = 0;
    const runQuery = async () => {
      rmSync(out, { recursive: true, force: true });
      const { seconds } = await runProcess(process.execPath, args, { cwd: tempDirectory });
      resultCount = await oracle.checkOutput(name, out);
      return { seconds };
    };
    const [millrace] = await measureInterleaved(Math.min(runs, MAX_RUNS), [runQuery]);
    return { millrace, results: resultCount };
  });
  oracle.close();
  for (const path of [bids, out]) rmSync(path, { recursive: true, force: true });
  const columns = {
    Query: (row) => row.name,
    Millrace: (row) => formatSeconds(row.millrace.medianSeconds),
    'Bids a second': (row) => formatCount(bidCount / row.millrace.medianSeconds),
    Results: (row) => formatCount(row.results),
  };
  return { title: `${formatCount(bidCount)} bids, medians of ${Math.min(runs, MAX_RUNS)}`, columns, rows };
}
