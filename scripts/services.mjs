// Starts real servers on loopback for tests and benchmarks, each in a temporary directory and on free ports.
import { execFileSync, spawn } from 'node:child_process';
import { randomUUID } from 'node:crypto';
import { once } from 'node:events';
import { chownSync, existsSync, globSync, mkdtempSync, openSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { createServer } from 'node:net';
import { tmpdir } from 'node:os';
import { delimiter, join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { fileURLToPath } from 'node:url';

export const BUCKET = 'millrace';
const START_TIMEOUT_MS = 90_000;

export function findProgram(name, installCommand) {
  const directories = [
    ...process.env.PATH.split(delimiter),
    fileURLToPath(new URL('../.tools/bin', import.meta.url)),
    '/usr/sbin',
    ...globSync('/usr/lib/postgresql/*/bin'),
  ];
  const path = directories.map((directory) => join(directory, name)).find(existsSync);
  if (!path) throw new Error(`${name} is not installed. Install it with: ${installCommand}`);
  return path;
}

export async function findFreePorts(count) {
  const servers = Array.from({ length: count }, () => createServer().listen(0, '127.0.0.1'));
  await Promise.all(servers.map((server) => once(server, 'listening')));
  const ports = servers.map((server) => server.address().port);
  await Promise.all(servers.map((server) => once(server.close(), 'close')));
  return ports;
}

/** Starts `program`, and resolves once `checkReady` succeeds. The server runs until `stop` is called. */
export async function startService({ directory, program, args, checkReady, signal = 'SIGKILL', user = {} }) {
  const logPath = join(directory, 'log');
  const logFd = openSync(logPath, 'a');
  const child = spawn(program, args, { cwd: directory, stdio: ['ignore', logFd, logFd], ...user });
  const exited = once(child, 'exit');
  const stopService = async () => {
    child.kill(signal);
    await exited;
    rmSync(directory, { recursive: true, force: true, maxRetries: 5 });
  };
  for (const deadlineMs = Date.now() + START_TIMEOUT_MS; ; await sleep(100)) {
    try {
      await checkReady();
      return { stop: stopService, child };
    } catch (error) {
      if (child.exitCode === null && Date.now() < deadlineMs) continue;
      const output = readFileSync(logPath, 'utf8').slice(-2000);
      await stopService();
      throw new Error(`${program} did not start: ${error.message}\n${output}`);
    }
  }
}

export const createServiceDirectory = (name) => mkdtempSync(join(tmpdir(), `millrace-${name}-`));

export async function startPostgres({ host = '127.0.0.1' } = {}) {
  const findPostgresProgram = (name) => findProgram(name, 'apt-get install postgresql');
  const directory = createServiceDirectory('postgres');
  // PostgreSQL refuses to run as root.
  const user = process.getuid?.() === 0 ? { uid: 65534, gid: 65534 } : {};
  if (user.uid) chownSync(directory, user.uid, user.gid);
  const password = randomUUID();
  writeFileSync(join(directory, 'password'), password);
  const options = ['-U', 'millrace', '--pwfile=password', '-A', 'scram-sha-256', '-E', 'UTF8', '--locale=C', '-N'];
  execFileSync(findPostgresProgram('initdb'), ['-D', 'data', ...options], { cwd: directory, stdio: 'pipe', ...user });
  writeFileSync(join(directory, 'data/pg_hba.conf'), 'host all all samenet scram-sha-256\n');
  const [port] = await findFreePorts(1);
  const args = ['-D', 'data', '-h', host, '-p', String(port), '-k', '', '-c', 'max_connections=300'];
  const checkReady = () => execFileSync(findPostgresProgram('pg_isready'), ['-q', '-h', host, '-p', String(port)]);
  const server = await startService({
    directory,
    program: findPostgresProgram('postgres'),
    args,
    checkReady,
    signal: 'SIGQUIT',
    user,
  });
  return { ...server, url: `postgres://millrace:${password}@${host}:${port}/postgres` };
}

export async function startNats() {
  const program = findProgram('nats-server', 'apt-get install nats-server');
  const directory = createServiceDirectory('nats');
  const password = randomUUID();
  const [port] = await findFreePorts(1);
  const args = ['-a', '127.0.0.1', '-p', String(port), '-js', '-sd', '.', '--user', 'millrace', '--pass', password];
  const checkReady = () => {
    if (!readFileSync(join(directory, 'log'), 'utf8').includes('Server is ready'))
      throw new Error('the log does not contain "Server is ready"');
  };
  const server = await startService({ directory, program, args, checkReady });
  return { ...server, url: `nats://millrace:${password}@127.0.0.1:${port}` };
}

export async function startS3({ host = '127.0.0.1' } = {}) {
  const program = findProgram('weed', 'micromamba create -p .tools -c conda-forge seaweedfs');
  const directory = createServiceDirectory('s3');
  const [accessKey, secretKey] = [randomUUID(), randomUUID()];
  const identity = {
    name: 'test',
    credentials: [{ accessKey, secretKey }],
    actions: ['Admin', 'Read', 'Write', 'List'],
  };
  writeFileSync(join(directory, 's3.json'), JSON.stringify({ identities: [identity] }));
  const names = ['s3', 'master', 'volume', 'filer'].flatMap((part) => [`${part}.port`, `${part}.port.grpc`]);
  const ports = await findFreePorts(names.length);
  const args = [
    ...['server', '-dir=.', `-ip=${host}`, `-ip.bind=${host}`, '-master.telemetry=false', '-s3', '-s3.config=s3.json'],
    ...['-s3.port.iceberg=0', '-volume.max=100', '-master.volumeSizeLimitMB=1024', '-master.electionTimeout=1s'],
    ...['-filer.localSocket=filer.sock', '-s3.localSocket=s3.sock'],
    ...names.map((name, index) => `-${name}=${ports[index]}`),
  ];
  const environment = {
    AWS_ENDPOINT_URL: `http://${host}:${ports[0]}`,
    AWS_REGION: 'us-east-1',
    AWS_ACCESS_KEY_ID: accessKey,
    AWS_SECRET_ACCESS_KEY: secretKey,
    AWS_EC2_METADATA_DISABLED: 'true',
    AWS_CONFIG_FILE: join(directory, 'none'),
    AWS_SHARED_CREDENTIALS_FILE: join(directory, 'none'),
  };
  process.env.AWS_SDK_JS_NODE_VERSION_SUPPORT_WARNING_DISABLED = 'true';
  const { S3 } = await import('@aws-sdk/client-s3');
  const s3 = new S3({
    endpoint: environment.AWS_ENDPOINT_URL,
    region: environment.AWS_REGION,
    credentials: { accessKeyId: accessKey, secretAccessKey: secretKey },
    forcePathStyle: true,
    maxAttempts: 1,
  });
  const checkReady = async () => {
    await s3.headBucket({ Bucket: BUCKET }).catch(() => s3.createBucket({ Bucket: BUCKET }));
    // SeaweedFS stores small objects inline as metadata, so only a large object shows that the volumes are ready.
    await s3.putObject({ Bucket: BUCKET, Key: 'ready', Body: Buffer.alloc(2 ** 20) });
  };
  const server = await startService({ directory, program, args, checkReady }).finally(() => s3.destroy());
  return { ...server, environment };
}
