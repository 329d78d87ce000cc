import { existsSync } from 'node:fs';
import { join } from 'node:path';
import { resolveProjectPath } from './paths.mjs';
import { runPeer } from './peers.mjs';

/** Returns a function that rejects unless `outputDirectory` matches DuckDB's output. A no-op without `duckdb`. */
export function createOutputChecker(duckdb, tempDirectory) {
  return async (workload, data, outputDirectory) => {
    if (!duckdb) return;
    const expectedDirectory = join(tempDirectory, 'expected', data.name);
    const expectedPath = join(expectedDirectory, workload.name);
    if (!existsSync(expectedPath))
      await runPeer(duckdb, { data, out: expectedDirectory, runs: 1, workloads: [workload] });
    await duckdb.runPython(
      resolveProjectPath('bench/harness/compare.py'),
      workload.output,
      expectedPath,
      outputDirectory,
    );
  };
}
