import { execFile } from 'node:child_process';
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { promisify } from 'node:util';
import { expect, onTestFinished, test } from 'vitest';
import { resolvePackagePath } from '../../../src/base/package-files.ts';

async function runJob(flow: string, settings: string[]) {
  const directory = mkdtempSync(join(tmpdir(), 'millrace-exchange-'));
  onTestFinished(() => rmSync(directory, { recursive: true }));
  const imports = "import { agg, aggregate, job, map, range, repartition } from 'millrace';";
  writeFileSync(join(directory, 'job.ts'), `${imports}\nexport default job({ name: 'test', flow: () => ${flow} });`);
  const options = ['--workers', '2', '--summary', 'summary.json', ...settings.flatMap((setting) => ['--set', setting])];
  const command = [resolvePackagePath('dist/cli.cjs'), 'run', 'job.ts', ...options];
  const { stdout, stderr } = await promisify(execFile)(process.execPath, command, { cwd: directory });
  return {
    result: JSON.parse(stdout),
    stderr,
    summary: JSON.parse(readFileSync(join(directory, 'summary.json'), 'utf8')),
  };
}

test('--summary contains the exchange metrics, and the run prints its bottleneck', async () => {
  const { result, stderr, summary } = await runJob(
    'range(0, 200_000).pipe(repartition(), aggregate({ sum: agg.sum((n) => n) }))',
    ['exchange.compression-codec=lz4', 'sink.max-buffer-size=64KB', 'exchange.max-buffer-size=32KB'],
  );
  expect(result).toEqual({ sum: (200_000 * 199_999) / 2 });
  for (const name of ['rawBytes', 'wireBytes', 'bypassedBytes', 'responses', 'maxResponseBytes'])
    expect(summary.exchange[name], name).toBeGreaterThan(0);
  expect(summary.exchange.peakSinkBytes).toBeLessThanOrEqual(64 * 1024);
  expect(summary.exchange.peakClientBytes).toBeLessThanOrEqual(32 * 1024);
  expect(stderr.trimEnd().endsWith(summary.bottleneck)).toBe(true);
});

test('compression that takes longer than the lease does not cause a worker loss', async () => {
  // Each executor's LZ4 call blocks its thread once, for two leases. A heartbeat on that thread would be missed.
  const slowFlow = `(() => {
    const lz4 = process.getBuiltinModule('node:module').createRequire(${JSON.stringify(resolvePackagePath('dist/cli.cjs'))})('lz4-napi');
    const { compressSync } = lz4;
    lz4.compressSync = (raw) => {
      if (!globalThis.hasBlocked) console.error('compressing slowly');
      if (!globalThis.hasBlocked) Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 3000);
      globalThis.hasBlocked = true;
      return compressSync(raw);
    };
    return range(0, 10_000).pipe(map(() => 'text '.repeat(20)), repartition(), aggregate({ count: agg.count() }));
  })()`;
  const { result, stderr } = await runJob(slowFlow, ['exchange.compression-codec=LZ4', 'worker.lease=1500ms']);
  expect(result).toEqual({ count: 10_000 });
  expect(stderr).toContain('compressing slowly');
});
