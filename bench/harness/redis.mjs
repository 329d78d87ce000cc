/** Starts a dedicated Redis server with default settings on a free loopback port. */
import { once } from 'node:events';
import { createServer } from 'node:net';
import { runProcess } from './process.mjs';

const HOST = '127.0.0.1';
const INSTALL_HINT = `redis-server is missing, so BullMQ is skipped. To install it: apt-get install redis-server,
brew install redis, or micromamba create -p DIR -c conda-forge redis-server and put DIR/bin on PATH.`;

async function findFreePort() {
  const server = createServer().listen(0, HOST);
  await once(server, 'listening');
  const { port } = server.address();
  await once(server.close(), 'close');
  return port;
}

/** Returns `{ host, port, version, stop }`. If Redis is missing, prints `INSTALL_HINT` and returns undefined. */
export async function startRedis(dir) {
  const versionResult = await runProcess('redis-server', ['--version']).catch((error) => {
    if (error.code !== 'ENOENT') throw error;
    console.error(INSTALL_HINT);
  });
  if (!versionResult) return undefined;
  const port = await findFreePort();
  return new Promise((resolve, reject) => {
    let log = '';
    const onSpawn = (child) => {
      const stop = () => {
        child.kill();
        return ended;
      };
      child.stdout.on('data', (text) => {
        log += text;
        if (/ready to accept connections/i.test(log))
          resolve({ host: HOST, port, version: /v=(\S+)/.exec(versionResult.stdout)?.[1], stop });
      });
    };
    const ended = runProcess('redis-server', ['--bind', HOST, '--port', `${port}`, '--dir', dir], { onSpawn }).catch(
      (error) => reject(new Error(`${error.message}\n${log}`)),
    );
  });
}
