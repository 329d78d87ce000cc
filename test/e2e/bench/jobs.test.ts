import { execFileSync } from 'node:child_process';
import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { parse } from 'csv-parse/sync';
import { afterAll, beforeAll, describe, expect, test } from 'vitest';
import type { PageView } from '../../../bench/jobs/inputs.ts';
import { createProject } from '../../support/cli.ts';
import { parseNdjson, readPartFiles, readText, resolveRepoPath, splitLines } from '../../support/files.ts';

let dataDirectory: string;

beforeAll(() => {
  dataDirectory = mkdtempSync(join(tmpdir(), 'millrace-test-'));
  // Large enough that each file has several splits.
  execFileSync(process.execPath, [resolveRepoPath('bench/make-data.mjs'), dataDirectory, '0.005']);
});
afterAll(() => rmSync(dataDirectory, { recursive: true }));

function computeWordCounts() {
  const counts = new Map<string, number>();
  for (const word of readText(dataDirectory, 'words.txt').trim().split(/[ \n]/))
    counts.set(word, (counts.get(word) ?? 0) + 1);
  return [...counts].map(([word, count]) => ({ word, count }));
}

function computeEtlRecords() {
  return parseNdjson<PageView>(readText(dataDirectory, 'events.ndjson'))
    .filter(({ status, client }) => status === 200 && !client.agent.startsWith('Googlebot'))
    .map(({ id, user, url, client, bytes }) => {
      const [, section, ref] = /^\/(.*?)\/.*\?ref=(.*)$/.exec(url) ?? [];
      return { id, user, section, ref, country: client.country, kb: Math.ceil(bytes / 1024) };
    });
}

function computeCustomerTotals() {
  const totals = new Map<string, { customer_id: number; orders: number; revenue: number; top: number }>();
  for (const order of parse<Record<string, string>>(readText(dataDirectory, 'orders.csv'), { columns: true })) {
    if (order.status === 'cancelled') continue;
    const total = totals.get(order.customer_id) ?? {
      customer_id: Number(order.customer_id),
      orders: 0,
      revenue: 0,
      top: 0,
    };
    total.orders++;
    total.revenue += Number(order.quantity) * Number(order.cents);
    total.top = Math.max(total.top, Number(order.cents));
    totals.set(order.customer_id, total);
  }
  return [...totals.values()];
}

function computeWindowTotals() {
  const minutes = new Map<string, { country: string; start: number; hits: number; bytes: number }>();
  for (const { ts, client, bytes } of parseNdjson<PageView>(readText(dataDirectory, 'events.ndjson'))) {
    const start = ts - (ts % 60_000);
    const minute = minutes.get(client.country + start) ?? { country: client.country, start, hits: 0, bytes: 0 };
    minute.hits++;
    minute.bytes += bytes;
    minutes.set(client.country + start, minute);
  }
  return [...minutes.values()];
}

describe.each(
  Object.entries({
    wordcount: computeWordCounts,
    etl: computeEtlRecords,
    groupby: computeCustomerTotals,
    windows: computeWindowTotals,
  }),
)('%s', (name, computeExpected) => {
  test.each(['1', '2'])('matches the reference implementation with --workers %s', async (workers) => {
    const { directory, runCli } = createProject({});
    const args = [
      'run',
      resolveRepoPath(`bench/jobs/${name}.ts`),
      '-p',
      `data=${dataDirectory}`,
      '-p',
      'out=out',
      '--workers',
      workers,
    ];
    const { code, stderr } = await runCli(args);
    expect(code, stderr).toBe(0);
    const normalizeOrder = (lines: string[]) => (name === 'etl' ? lines : lines.sort());
    expect(normalizeOrder(splitLines(readPartFiles(join(directory, 'out')).join('')))).toEqual(
      normalizeOrder(computeExpected().map((record) => JSON.stringify(record))),
    );
  });
});
