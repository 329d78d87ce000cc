// Shared by the fixtures' jobs. The script runs a job first, and a test creates the file `resumed` before it resumes it.
import { appendFileSync, existsSync, writeFileSync } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
import * as m from 'millrace';

export const SETTINGS = { 'worker.threads': 2, 'worker.memory': '1GB' };

export const isResumed = () => existsSync('resumed');

export const waitForever = () => sleep(2 ** 30);

export const logCall = (call) =>
  appendFileSync('calls.ndjson', `${JSON.stringify({ ...call, isResumed: isResumed() })}\n`);

/** A function for each type of key, from a small integer. */
export const KEY_ENCODERS = {
  number: (group) => group * 1.5,
  bigint: (group) => 2n ** 70n + BigInt(group),
  string: (group) => `größe-${group}-€`,
  date: (group) => new Date(Date.UTC(2020, 0, 1 + group)),
  array: (group) => [group, `part-${group}`, BigInt(group)],
};

/** Keeps bigints and dates distinguishable in JSON. */
export function tagTypes(value) {
  if (typeof value === 'bigint') return { bigint: String(value) };
  if (value instanceof Date) return { date: value.getTime() };
  if (Array.isArray(value)) return value.map(tagTypes);
  if (typeof value !== 'object' || value === null) return value;
  return Object.fromEntries(Object.entries(value).map(([name, field]) => [name, tagTypes(field)]));
}

/** Until the resume, its commit blocks if `shouldBlock(records)`. That leaves the commits of later sinks pending too. */
export const createBlockingSink = (name, shouldBlock = () => true) =>
  m.sink({
    open: () => [],
    write: (writer, records) => writer.push(...records),
    prepare: (writer, { idempotencyKey, attempt, epoch }) => ({ records: writer, idempotencyKey, attempt, epoch }),
    async commit({ records, ...atPrepare }, { idempotencyKey, attempt, epoch }) {
      if (!isResumed() && shouldBlock(records)) {
        writeFileSync(`${name}.blocked`, '');
        await waitForever();
      }
      logCall({ name, records, atPrepare, atCommit: { idempotencyKey, attempt, epoch } });
    },
  });
