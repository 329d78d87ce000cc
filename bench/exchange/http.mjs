// Compares the exchange between two processes, with default settings, with one plain HTTP response of the same bytes.

import { strictEqual } from 'node:assert';
import { fork } from 'node:child_process';
import { randomUUID } from 'node:crypto';
import { once } from 'node:events';
import { Agent } from 'undici';
import { resolveProjectPath } from '../harness/paths.mjs';
import { createTable, loadEngine, MB, measureMedianSeconds } from './shared.mjs';

function readPlainHttp(agent, origin) {
  return new Promise((resolve, reject) => {
    let bytes = 0;
    agent.dispatch(
      { method: 'GET', origin, path: '/' },
      {
        onRequestStart() {},
        onResponseStart() {},
        onResponseData(_controller, chunk) {
          bytes += chunk.length;
        },
        onResponseEnd: () => resolve(bytes),
        onResponseError: (_controller, error) => reject(error),
      },
    );
  });
}

function readExchange(engine, transport, origin) {
  const { ExchangeClient, FetchSlots, createHttpConnection, createExchangeStats, resolveSettings } = engine;
  const settings = resolveSettings({});
  const stats = createExchangeStats();
  return new Promise((resolve, reject) => {
    let bytes = 0;
    const client = new ExchangeClient({
      connections: [
        createHttpConnection({
          transport,
          origin,
          bufferName: randomUUID(),
          consumer: 0,
          verifiesChecksums: true,
          stats,
        }),
      ],
      slots: new FetchSlots(settings['exchange.client-threads']),
      stats,
      limitBytes: settings['exchange.max-buffer-size'],
      maxResponseBytes: settings['exchange.max-response-size'],
      multiplier: settings['exchange.concurrent-request-multiplier'],
      maxErrorMs: settings['exchange.max-error-duration'],
      mergesSegments: false,
      retriesCorruption: false,
      onFrame(frame) {
        bytes += frame.length;
        client.markProcessed(frame.length);
      },
      onSignal() {
        client.abort();
        resolve(bytes);
      },
      onError: reject,
    });
  });
}

export async function compareWithHttp(scale) {
  const engine = await loadEngine();
  const token = randomUUID();
  const server = fork(resolveProjectPath('bench/exchange/server.mjs'));
  const agent = new Agent();
  const http = engine.createHttpTransport(token, 10_000);
  try {
    server.send({ token, totalBytes: 1024 * MB * scale });
    const exitFailure = once(server, 'exit').then(([code, signal]) =>
      Promise.reject(new Error(`The producer process exited with ${signal ?? `code ${code}`} before listening.`)),
    );
    const [{ exchangeOrigin, plainOrigin, bytes }] = await Promise.race([once(server, 'message'), exitFailure]);
    const [plainSeconds, exchangeSeconds] = await measureMedianSeconds(
      [
        async () => strictEqual(await readPlainHttp(agent, plainOrigin), bytes),
        async () => strictEqual(await readExchange(engine, http.transport, exchangeOrigin), bytes),
      ],
      5,
    );
    const computeMbPerSecond = (seconds) => Math.round(bytes / MB / seconds);
    return createTable(
      `${Math.round(bytes / MB)}MB between two processes`,
      ['Through', 'MB/s', 'Relative to plain', 'Target'],
      [
        ['plain `node:http` and undici', computeMbPerSecond(plainSeconds), '', ''],
        [
          'the exchange, checksum on, no codec',
          computeMbPerSecond(exchangeSeconds),
          `${Math.round((100 * plainSeconds) / exchangeSeconds)}%`,
          '70%',
        ],
      ],
    );
  } finally {
    await Promise.all([agent.destroy(), http.close()]);
    if (server.connected) server.disconnect();
  }
}
