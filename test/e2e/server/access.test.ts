import { statSync } from 'node:fs';
import { type OutgoingHttpHeaders, request } from 'node:http';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import { parseServerUrls } from '../../../src/base/server-address.ts';
import { checkHostAndOrigin } from '../../../src/server/http/access.ts';
import { createSelfSignedCertificate } from '../../support/certificate.ts';
import { createJobSource, createProject } from '../../support/cli.ts';
import { startServer } from '../../support/server.ts';

/** Uses a raw request, because `fetch` does not allow setting the Host or Upgrade header. */
const getStatus = (url: string, headers: OutgoingHttpHeaders) =>
  new Promise((resolve, reject) =>
    request(url, { headers, agent: false }, (response) => resolve(response.resume().statusCode))
      .on('error', reject)
      .end(),
  );

const createAuthHeaders = (token: string) => ({ authorization: `Bearer ${token}` });

test('every route except the health probes requires a token of the matching role', async () => {
  const server = await startServer();
  expect(server.url).toMatch(/^http:\/\/127\.0\.0\.1:/);
  const { paths } = await server.callApi('GET', '/v1/openapi.json');
  const unauthenticatedPaths: string[] = [];
  for (const [path, methods] of Object.entries<object>(paths)) {
    for (const method of Object.keys(methods)) {
      const otherRoleToken = server.readToken(path === '/v1/worker-link' ? 'admin' : 'worker');
      const ingestHeaders = path === '/v1/streams/{name}' ? [] : [createAuthHeaders(server.readToken('ingest'))];
      for (const headers of [{}, createAuthHeaders('wrong'), createAuthHeaders(otherRoleToken), ...ingestHeaders]) {
        const response = await fetch(server.url + path.replace(/{\w+}/g, 'x'), {
          method: method.toUpperCase(),
          headers,
        });
        if (response.status !== 401) unauthenticatedPaths.push(path);
        else expect(await response.json()).toMatchObject({ error: { code: 'UNAUTHORIZED', hint: expect.any(String) } });
      }
    }
  }
  expect(new Set(unauthenticatedPaths)).toEqual(new Set(['/healthz', '/readyz']));

  const createUpgradeHeaders = (upgrade: string) => ({
    connection: 'upgrade',
    upgrade,
    ...createAuthHeaders(server.token),
  });
  expect(await getStatus(`${server.url}/v1/worker-link`, createUpgradeHeaders('websocket'))).toBe(401);
  expect(await getStatus(`${server.url}/v1/jobs`, createUpgradeHeaders('h2c'))).toBe(200);

  const result = await server.runCli(['jobs'], { env: { MILLRACE_TOKEN: 'wrong' } });
  expect(result).toMatchObject({ code: 2, stderr: expect.stringContaining('token is invalid') });
  for (const kind of ['admin', 'worker', 'ingest']) {
    expect(statSync(join(server.project.directory, '.millrace/tokens', kind)).mode & 0o777).toBe(0o600);
    expect(server.getLog()).not.toContain(server.readToken(kind));
  }
});

test('Host and Origin are checked, but not for a probe', async () => {
  const { url, token } = await startServer({ args: ['--allow-host', 'Jobs.test'] });
  const getJobsStatus = (headers: OutgoingHttpHeaders) =>
    getStatus(`${url}/v1/jobs`, { ...createAuthHeaders(token), ...headers });
  expect(await getJobsStatus({ host: 'other.test' })).toBe(403);
  for (const origin of ['http://other.test', 'null', 'http://127.0.0.1:1'])
    expect(await getJobsStatus({ origin })).toBe(403);
  expect(await getJobsStatus({ origin: url })).toBe(200);
  expect(await getJobsStatus({ host: 'jobs.test:443' })).toBe(200);
  for (const probe of ['healthz', 'readyz'])
    expect(await getStatus(`${url}/${probe}`, { host: '192.0.2.1:7420' })).toBe(200);
});

test('only a server bound to a network interface accepts any Host address', () => {
  const createHostCheck = (host: string) => () =>
    checkHostAndOrigin(
      { host, allowedHosts: [], tokens: { admin: 'a', worker: 'b', ingest: 'c' } },
      { host: '192.0.2.1:7420' },
    );
  expect(createHostCheck('0.0.0.0')).not.toThrow();
  expect(createHostCheck('127.0.0.1')).toThrow('does not accept the Host header');
});

test('no token is sent over a network in plaintext without --insecure', async () => {
  const result = await createProject({}).runCli(['server', '--host', '0.0.0.0', '--port', '0']);
  expect(result).toMatchObject({ code: 2, stderr: expect.stringContaining('--tls-cert') });
  expect(() => parseServerUrls('http://127.0.0.1:1,http://jobs.test')).toThrow('unencrypted');
  expect(() => parseServerUrls('http://127.0.0.1.test')).toThrow('unencrypted');
  expect(parseServerUrls('http://jobs.test', true)).toHaveLength(1);
  expect(parseServerUrls('https://jobs.test,http://[::1]:1')).toHaveLength(2);
});

test('the three tokens must differ', async () => {
  const env = { MILLRACE_TOKEN: 'same', MILLRACE_WORKER_TOKEN: 'same' };
  const result = await createProject({}).runCli(['server', '--port', '0'], { env });
  expect(result).toMatchObject({ code: 2, stderr: expect.stringContaining('must differ') });
});

test('over TLS, clients and workers accept only a trusted certificate', async () => {
  const { cert, key } = await createSelfSignedCertificate('127.0.0.1');
  const server = await startServer({
    files: { 'job.ts': createJobSource('m.range(0, 3)'), 'cert.pem': cert, 'key.pem': key },
    args: ['--tls-cert', 'cert.pem', '--tls-key', 'key.pem', '--set', 'coordinator.executes=false'],
  });
  expect(server.url).toMatch(/^https:/);
  const untrustedResult = await server.runCli(['jobs']);
  expect(untrustedResult).toMatchObject({ code: 1, stderr: expect.stringContaining('is not trusted: self-signed') });
  expect(untrustedResult.stderr).not.toMatch(/Cannot reach the server|Start a server/);
  const plaintextResult = await server.runCli(['jobs', '--server', server.url.replace('https', 'http')]);
  expect(plaintextResult.stderr).toContain('use https://');
  const env = { NODE_EXTRA_CA_CERTS: 'cert.pem' };
  server.startCli(['worker'], { env });
  await server.runCli(['deploy', 'job.ts'], { env });
  expect(await server.runCli(['start', 'test', '--wait'], { env })).toMatchObject({ code: 0, stdout: '0\n1\n2\n' });
  const invalidCertResult = await server.runCli([
    'server',
    '--port',
    '0',
    '--tls-cert',
    'key.pem',
    '--tls-key',
    'key.pem',
  ]);
  expect(invalidCertResult).toMatchObject({ code: 2, stderr: expect.stringContaining('Cannot set up TLS') });
});

test('a TLS client that connects to a plaintext server reports the protocol mismatch', async () => {
  const server = await startServer({ args: ['--set', 'coordinator.executes=false'] });
  const { stderr } = await server.runCli(['jobs', '--server', server.url.replace('http', 'https')]);
  expect(stderr).toContain('does not support TLS');
});

test('a standby listens and reports live but not ready to health probes', async () => {
  const { project } = await startServer();
  const { url } = await startServer({ project });
  expect([await getStatus(`${url}/healthz`, {}), await getStatus(`${url}/readyz`, {})]).toEqual([200, 503]);
});
