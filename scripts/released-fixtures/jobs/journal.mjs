// Subtasks that succeed, spawn, are rejected, and fail the run. Two of the three journals are left unsealed.
import { setTimeout as sleep } from 'node:timers/promises';
import * as m from 'millrace';
import { isResumed, KEY_ENCODERS, logCall, SETTINGS, tagTypes, waitForever } from './common.mjs';

const createTasks = (group) =>
  Object.entries(KEY_ENCODERS).map(([type, encodeKey]) => ({ name: `${type} ${group}`, key: encodeKey(group) }));

/** A key of this length is stored as its digest. */
const LONG_KEY_TASK = { name: 'long', key: 'k'.repeat(300) };

async function crawl(task, ctx) {
  logCall({ name: task.name, idempotencyKey: ctx.idempotencyKey });
  if (task.name === 'parent') for (const child of [...createTasks(1), LONG_KEY_TASK]) ctx.spawn(child);
  if (task.name !== 'fatal') return task;
  if (!isResumed()) throw await sleep(3000, new Error('The first run fails here.'));
  for (const child of [...[0, 1, 2].flatMap(createTasks), LONG_KEY_TASK]) ctx.spawn(child);
  return task;
}

function convertLine(line, ctx) {
  logCall({ name: line });
  ctx.log(`converting ${line}`);
  if (line === 'bad') throw new Error('The line is bad.');
  return { name: line, key: BigInt(line.length) };
}

export default m.job({
  name: 'journal',
  params: { label: String, since: Date },
  settings: SETTINGS,
  flow() {
    const roots = m.source({
      splits: () => ['early', 'late'],
      async read(split) {
        if (split === 'early') return [{ name: 'parent' }, { name: 'fatal' }];
        if (!isResumed()) await waitForever();
        return [{ name: 'late' }];
      },
    });
    const crawled = m.merge(roots, m.from(createTasks(0))).pipe(
      m.subtasks(crawl, { unique: (task) => task.key, label: (task) => task.name }),
      m.subtasks((task) => {
        logCall({ name: `second ${task.name}` });
        return task;
      }),
    );
    const converted = m.readLines('lines.txt').pipe(
      m.tap((line) => isResumed() && logCall({ name: `reread ${line}` })),
      m.subtasks(convertLine, { label: (line) => `line ${line}`, retries: 1, onFailure: 'reject' }),
    );
    return m.merge(crawled, converted).pipe(m.map(tagTypes), m.writeNdjson('output.ndjson'));
  },
});
