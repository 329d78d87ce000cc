// A server's jobs. The script deploys each through a module that exports it as the default.
import { existsSync, writeFileSync } from 'node:fs';
import * as m from 'millrace';
import { createBlockingSink, isResumed, logCall, waitForever } from './common.mjs';

export const report = m.job({
  name: 'report',
  params: { prefix: String, count: 2, since: new Date(0), failAt: -1 },
  settings: { 'history.keep': 50 },
  flow: ({ prefix, count, since, failAt }) =>
    m.range(0, count).pipe(
      m.concatMap(async (index) => {
        console.log(`reporting ${index}`);
        if (index === failAt) throw new RangeError('The report failed.', { cause: new Error('It has no data.') });
        return `${prefix} ${index} ${since.getUTCFullYear()}`;
      }),
    ),
});

export const scheduled = m.job({ name: 'scheduled', flow: () => m.range(0, 2) });

export const rerun = m.job({
  name: 'rerun',
  flow: () =>
    m.range(1, 4).pipe(
      m.subtasks(
        (value, ctx) => {
          logCall({ name: 'rerun', value, idempotencyKey: ctx.idempotencyKey });
          ctx.log(`squaring ${value}`);
          if ((value === 3 && !existsSync('repaired')) || (value === 4 && !isResumed()))
            throw new Error(`No ${value}.`);
          return value * value;
        },
        { label: (value) => `value ${value}`, onFailure: 'reject' },
      ),
      m.aggregate({ sum: m.agg.sum((value) => value) }),
      // A rerun changes the sum, which supersedes this subtask.
      m.subtasks(({ sum }) => sum, { unique: () => 'total' }),
    ),
});

export const failing = m.job({
  name: 'failing',
  flow: () =>
    m.range(0, 3).pipe(
      m.subtasks(
        (value) => {
          logCall({ name: 'failing', value });
          if (value === 2 && !isResumed()) throw new Error('The first run fails here.');
          return value;
        },
        { global: 1 },
      ),
    ),
});

export const decided = m.job({
  name: 'decided',
  settings: { 'worker.lease': '4s' },
  flow() {
    const rows = m.range(0, 3).pipe(m.map((id) => ({ id, isResumed: isResumed() })));
    return [
      rows.pipe(createBlockingSink('decided')),
      rows.pipe(m.writeNdjson('output/decided.ndjson')),
      rows.pipe(m.writeNdjson('output/decided')),
    ];
  },
});

export const stream = m.job({
  name: 'stream',
  settings: { 'checkpoint.interval': '200ms' },
  flow: () =>
    m.fromHttp('amounts').pipe(
      m.take(6),
      m.scanBy(
        () => 'total',
        (sum, amount) => sum + amount,
        0,
      ),
    ),
});

export const idle = m.job({ name: 'idle', flow: () => m.fromHttp('backlog').pipe(m.take(3)) });

/** It blocks. With `failsOnce`, its first attempt fails instead, and so does each one after the resume. */
export const retried = m.job({
  name: 'retried',
  params: { label: String, failsOnce: false },
  settings: { 'job.concurrency': 3 },
  flow: ({ label, failsOnce }) =>
    m.once(async () => {
      logCall({ name: label });
      if (failsOnce && (isResumed() || !existsSync(`${label}.failed`))) {
        writeFileSync(`${label}.failed`, '');
        throw new Error('The attempt fails here.');
      }
      writeFileSync(`${label}.blocked`, '');
      await waitForever();
    }),
});
