// Standalone mode: one function, run once on one worker and retried if it fails.
import { statfs } from 'node:fs/promises';
import { job, once } from 'millrace';

export default job({
  name: 'standalone',
  params: { path: '.' },
  settings: { 'task.retries': 2, 'task.retry-interval': '1s', 'task.timeout': '30s' },
  flow: ({ path }) =>
    once(async () => {
      const { bavail, bsize } = await statfs(path);
      return { path, freeBytes: bavail * bsize };
    }),
});
