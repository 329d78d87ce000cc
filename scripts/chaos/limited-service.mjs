/** A mock external service that doubles numbers after a delay, and records the peak number of concurrent calls. */
import { once } from 'node:events';
import { createServer } from 'node:http';
import { SERVICES_ADDRESS } from './network.mjs';
import { LEASE_MS } from './plan.mjs';

export async function startLimitedService({ responseDelayMs }) {
  const exclusions = [];
  let [activeCount, peakCount] = [0, 0];
  const server = createServer((request, response) => {
    const query = new URL(request.url, 'http://service').searchParams;
    const nowMs = Date.now();
    const isExcluded = ({ address, fromMs, toMs }) =>
      address === request.socket.remoteAddress && nowMs >= fromMs && nowMs < toMs;
    // A restored link delivers stale requests from callers that have already exited.
    const isStale = nowMs - Number(query.get('sentMs')) > LEASE_MS / 2;
    const weight = isStale || exclusions.some(isExcluded) ? 0 : 1;
    activeCount += weight;
    peakCount = Math.max(peakCount, activeCount);
    const sendResponse = () => {
      clearTimeout(timer);
      response.off('close', sendResponse);
      activeCount -= weight;
      response.end(String(2 * Number(query.get('n'))));
    };
    const timer = setTimeout(sendResponse, responseDelayMs);
    response.on('close', sendResponse);
  });
  server.keepAliveTimeout = 0;
  await once(server.listen(0, SERVICES_ADDRESS), 'listening');
  return {
    url: `http://${SERVICES_ADDRESS}:${server.address().port}`,
    getPeakCount: () => peakCount,
    /** Excludes the calls that a frozen host makes on resuming, before it detects that its lease has expired. */
    excludeHost(address, frozenMs) {
      const fromMs = Date.now() + frozenMs;
      if (frozenMs > LEASE_MS / 2) exclusions.push({ address, fromMs, toMs: fromMs + 500 });
    },
    close: () => server.close().closeAllConnections(),
  };
}
