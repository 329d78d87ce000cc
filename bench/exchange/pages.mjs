// Compares page encoding and decoding, including the checksum, with msgpackr and its record extension.
import { deepStrictEqual } from 'node:assert';
import { once } from 'node:events';
import { isMainThread, parentPort, Worker, workerData } from 'node:worker_threads';
import { Packr } from 'msgpackr';
import { createOrders } from './orders.mjs';
import { createTable, loadEngine, measureMedianSeconds } from './shared.mjs';

const BATCH_ROWS = 4096;
const BATCH_COUNT = 32;

async function measureEncodings(scale) {
  const { NO_CODEC, Page, PageEncoder, decodeFrameBody, sealFrame, verifyChecksum } = await loadEngine();
  // The JSON round trip flattens V8 strings, to match the strings that a file reader produces.
  const rows = JSON.parse(JSON.stringify(createOrders(BATCH_COUNT * BATCH_ROWS)));
  const batches = Array.from({ length: BATCH_COUNT }, (_, i) => rows.slice(i * BATCH_ROWS, (i + 1) * BATCH_ROWS));
  const packr = new Packr({ useRecords: true, structures: [] });
  const encoder = new PageEncoder();
  const decodePage = (frame) => {
    verifyChecksum(frame);
    return new Page(decodeFrameBody(frame)).decodeRows();
  };
  const formats = [
    { encode: (batch) => [packr.pack(batch)], decode: (bytes) => packr.unpack(bytes) },
    { encode: (batch) => encoder.encode(batch).map((frame) => sealFrame(frame, NO_CODEC)), decode: decodePage },
  ];
  const sizes = formats.map(({ encode, decode }) => {
    const parts = encode(batches[0]);
    deepStrictEqual(parts.flatMap(decode), batches[0]);
    return (parts.reduce((sum, part) => sum + part.length, 0) / BATCH_ROWS).toFixed(1);
  });
  const iterationCount = Math.ceil(512 * scale);
  const [msgpackrSeconds, pageSeconds] = await measureMedianSeconds(
    formats.map(({ encode, decode }) => () => {
      for (let i = 0; i < iterationCount; i++) for (const part of encode(batches[i % BATCH_COUNT])) decode(part);
    }),
    5,
  );
  const formatRowRate = (seconds) => ((iterationCount * BATCH_ROWS) / 1e6 / seconds).toFixed(1);
  return [
    ['msgpackr with records', formatRowRate(msgpackrSeconds), sizes[0], '', ''],
    ['pages', formatRowRate(pageSeconds), sizes[1], `${(msgpackrSeconds / pageSeconds).toFixed(1)}×`, '3×'],
  ];
}

/** Measures in a new thread, like an executor: this thread's earlier work would slow the two formats unequally. */
export async function comparePages(scale) {
  const [rows] = await once(new Worker(new URL(import.meta.url), { workerData: scale }), 'message');
  return createTable(
    'Encoding and decoding order rows',
    ['Format', 'M rows/s', 'Bytes a row', 'Against msgpackr', 'Target'],
    rows,
  );
}

if (!isMainThread) parentPort.postMessage(await measureEncodings(workerData));
