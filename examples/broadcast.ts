// Broadcast mode: a setup step, the same function on every worker, and a final step. Run it with --workers 3.
import { eachWorker, job, map, once } from 'millrace';
import { toArray } from 'rxjs';

export default job({
  name: 'broadcast',
  flow: () =>
    once(() => ({ minNode: 20 })).pipe(
      eachWorker(({ minNode }, ctx) => ({
        worker: ctx.worker,
        isFit: Number.parseInt(process.versions.node, 10) >= minNode,
      })),
      toArray(),
      map((reports) => ({
        workers: reports.length,
        unfit: reports.filter(({ isFit }) => !isFit).map(({ worker }) => worker),
      })),
    ),
});
