import { randomUUID } from 'node:crypto';
import { once } from 'node:events';
import { connect, createServer } from 'node:net';
import pg from 'pg';
import { inject, onTestFinished } from 'vitest';
import { BUCKET } from '../../scripts/services.mjs';

const createUniqueName = () => `t${randomUUID().replaceAll('-', '')}`;

/** Returns the URL of an unused directory in the test bucket. */
export const createS3Directory = (): string => `s3://${BUCKET}/${createUniqueName()}`;

export async function runSql(url: string, text: string, values?: unknown[]) {
  const client = new pg.Client(url);
  await client.connect();
  try {
    return (await client.query(text, values)).rows;
  } finally {
    await client.end();
  }
}

/** Returns the URL of an empty database, including the password. */
export async function createDatabase(): Promise<string> {
  const url = new URL(inject('postgresUrl'));
  const name = createUniqueName();
  await runSql(url.href, `create database ${name}`);
  url.pathname = name;
  return url.href;
}

/**
 * Starts a TCP proxy for the server at `url`, and returns the proxied URL. `shouldDisconnect` receives a connection's
 * traffic in each direction, and resets the connection by returning true.
 */
export async function startDisconnectingProxy(
  url: string,
  shouldDisconnect: (bytes: { up: number; down: number }) => boolean,
) {
  const target = new URL(url);
  const sockets = new Set<import('node:net').Socket>();
  const server = createServer((client) => {
    const upstream = connect(Number(target.port), target.hostname);
    const bytes = { up: 0, down: 0 };
    for (const [from, to, direction] of [
      [client, upstream, 'up'],
      [upstream, client, 'down'],
    ] as const) {
      sockets.add(from);
      from.on('error', () => to.destroy()).on('close', () => to.end());
      from.on('data', (chunk) => {
        bytes[direction] += chunk.length;
        if (!shouldDisconnect(bytes)) return void to.write(chunk);
        client.resetAndDestroy();
        upstream.destroy();
      });
    }
  }).listen(0, '127.0.0.1');
  await once(server, 'listening');
  onTestFinished(() => {
    server.close();
    for (const socket of sockets) socket.destroy();
  });
  const proxyUrl = new URL(url);
  proxyUrl.port = String(server.address().port);
  return proxyUrl.href.replace(/\/$/, '');
}
