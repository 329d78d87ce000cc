import { get, type IncomingMessage } from 'node:http';
import { json } from 'node:stream/consumers';
import { job, range, subtasks } from 'millrace';

const fetchJson = (url: string) =>
  new Promise<IncomingMessage>((resolve, reject) => get(url, resolve).on('error', reject)).then(json);

export default job({
  name: 'limited',
  params: { count: Number, limit: Number, url: String },
  flow: ({ count, limit, url }) =>
    range(0, count).pipe(
      // A call that fails because of a network fault counts as an ordinary failure, so retries are required.
      subtasks(async (n) => ({ n, double: await fetchJson(`${url}/?n=${n}&sentMs=${Date.now()}`) }), {
        global: limit,
        retries: 3,
        retryInterval: '500ms',
      }),
    ),
});
