// The producer process for http.mjs. Serves the same pages from an output buffer and from a plain HTTP server.
import { once } from 'node:events';
import { createServer } from 'node:http';
import { createOrders } from './orders.mjs';
import { loadEngine } from './shared.mjs';

const {
  FrameKind,
  NO_CODEC,
  PageEncoder,
  OutputBuffer,
  createExchangeStats,
  createNumbersFrame,
  openEndpoint,
  resolveSettings,
  sealFrame,
} = await loadEngine();
const settings = resolveSettings({});
const pages = new PageEncoder().encode(createOrders(200_000));

function* generatePages(totalBytes) {
  for (let index = 0, bytes = 0; bytes < totalBytes; index++) {
    const page = pages[index % pages.length];
    bytes += page.length;
    yield page;
  }
}

/** Computes each page's checksum on every send. In a worker process, another thread computes it. */
function createOutputBuffer(totalBytes) {
  const frames = [...generatePages(totalBytes), createNumbersFrame(FrameKind.watermark, Infinity)];
  let freeBytes = settings['sink.max-buffer-size'];
  let nextIndex = 0;
  let isFilling = false;
  // Adds one frame per event loop iteration, as an executor would.
  const fillBuffer = () => {
    isFilling = nextIndex < frames.length && frames[nextIndex].length <= freeBytes;
    if (!isFilling) return;
    freeBytes -= frames[nextIndex].length;
    outputBuffer.add(sealFrame(frames[nextIndex++], NO_CODEC), 0);
    setImmediate(fillBuffer);
  };
  const outputBuffer = new OutputBuffer({
    consumerCount: 1,
    maxResponseBytes: settings['exchange.max-response-size'],
    stats: createExchangeStats(),
    onFreed(bytes) {
      freeBytes += bytes;
      if (!isFilling) fillBuffer();
    },
    onAllReleased() {},
  });
  fillBuffer();
  return outputBuffer;
}

const [{ token, totalBytes }] = await once(process, 'message');
const outputBuffers = new Map();
const endpoint = await openEndpoint(token, (name) =>
  outputBuffers.getOrInsertComputed(name, () => createOutputBuffer(totalBytes)),
);
const plainServer = createServer(async (_request, response) => {
  response.writeHead(200, { 'content-length': bytes });
  for (const page of generatePages(totalBytes)) if (!response.write(page)) await once(response, 'drain');
  response.end();
});
const bytes = [...generatePages(totalBytes)].reduce((sum, page) => sum + page.length, 0);
await once(plainServer.listen(0, '127.0.0.1'), 'listening');
process.on('disconnect', () => process.exit());
process.send({ exchangeOrigin: endpoint.origin, plainOrigin: `http://127.0.0.1:${plainServer.address().port}`, bytes });
