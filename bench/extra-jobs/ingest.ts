// One exchange and no window: each ingested record is shuffled to the task that owns its key and emitted as a result.
import { fromHttp, job, map, scanBy } from 'millrace';

export default job({
  name: 'ingest',
  flow: () =>
    fromHttp<{ id: number; user: number }>('events').pipe(
      scanBy(
        (event) => event.user,
        (_, event) => event.id,
        0,
      ),
      map(({ state }) => state),
    ),
});
