// Subtasks that only sleep. On worker 0 they sleep ten times as long.
import { setTimeout as sleep } from 'node:timers/promises';
import { agg, aggregate, job, range, subtasks } from 'millrace';

export default job({
  name: 'slow-worker',
  params: { count: 1500, waitMs: 10 },
  flow: ({ count, waitMs }) =>
    range(0, count).pipe(
      subtasks((n, ctx) => sleep(ctx.worker === 0 ? 10 * waitMs : waitMs, n * 2)),
      aggregate({ done: agg.count(), total: agg.sum((n) => n) }),
    ),
});
