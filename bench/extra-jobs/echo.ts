import { job, map, readNdjson } from 'millrace';

export default job({
  name: 'echo',
  settings: { 'job.concurrency': 4 },
  flow: () => readNdjson<{ n: number; text: string }>('-').pipe(map(({ n, text }) => ({ n: 2 * n, text }))),
});
