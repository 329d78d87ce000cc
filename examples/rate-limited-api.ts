// Calls an API that allows 4 concurrent requests and 50 requests per second, and that fails intermittently.
// The job starts a mock of the API on loopback. `refused` counts the requests that exceeded its limits.
import { once as waitForEvent } from 'node:events';
import { createServer } from 'node:http';
import type { AddressInfo } from 'node:net';
import { agg, aggregate, flatMap, job, once, resource, subtasks } from 'millrace';

const MAX_CONCURRENCY = 4;
const MAX_REQUESTS_PER_SECOND = 50;

async function startService() {
  const seenPaths = new Set<string>();
  let arrivalsMs: number[] = [];
  let activeCount = 0;
  let rejectedCount = 0;
  const server = createServer((request, response) => {
    const path = String(request.url);
    const id = Number(path.slice(1));
    arrivalsMs = [...arrivalsMs.filter((arrivalMs) => arrivalMs > performance.now() - 1000), performance.now()];
    if (activeCount >= MAX_CONCURRENCY || arrivalsMs.length > MAX_REQUESTS_PER_SECOND) {
      rejectedCount++;
      response.writeHead(429).end();
      return;
    }
    const status = id % 10 === 0 && !seenPaths.has(path) ? 503 : 200;
    seenPaths.add(path);
    activeCount++;
    setTimeout(() => {
      activeCount--;
      response.writeHead(status).end(JSON.stringify({ cents: 100 * id, refused: rejectedCount }));
    }, 50);
  });
  await waitForEvent(server.listen(0, '127.0.0.1'), 'listening');
  return server;
}

const getService = resource(startService, (server) => server.close().closeAllConnections());

export default job({
  name: 'rate-limited-api',
  params: { count: 60 },
  flow: ({ count }) =>
    once(async () => `http://127.0.0.1:${((await getService()).address() as AddressInfo).port}`).pipe(
      flatMap((origin) => Array.from({ length: count }, (_, id) => `${origin}/${id}`)),
      subtasks(
        async (url, ctx) => {
          const response = await fetch(url, { signal: ctx.signal });
          const body = await response.text();
          if (!response.ok) throw new Error(`The service responded with status ${response.status}, expected 2xx.`);
          return JSON.parse(body) as { cents: number; refused: number };
        },
        {
          global: MAX_CONCURRENCY,
          // `rate` limits request starts. Requests may arrive in bursts, so stay 20% below the service's limit.
          rate: `${0.8 * MAX_REQUESTS_PER_SECOND}/s`,
          retries: 3,
          retryInterval: (_error, attempt) => 50 * 2 ** attempt,
          timeout: '10s',
        },
      ),
      aggregate({
        prices: agg.count(),
        cents: agg.sum((price) => price.cents),
        refused: agg.max((price) => price.refused),
      }),
    ),
});
