// Shard run mode: each shard is a subtask that receives its id, its param and the shard count.
// Here the param is a time zone, and the shard computes the local hour in that zone.
import { job, shards, sortBy, subtasks } from 'millrace';

export default job({
  name: 'shard-run',
  params: { regions: '0=Europe/Berlin,1=America/New_York,2=Asia/Tokyo', at: '2024-01-15T12:00:00Z' },
  flow: ({ regions, at }) =>
    shards(regions).pipe(
      subtasks(({ id, param: timeZone, total }) => ({
        id,
        total,
        timeZone,
        hour: Number(new Date(at).toLocaleString('en-GB', { timeZone, hour: 'numeric' })),
      })),
      sortBy((shard) => shard.id),
    ),
});
