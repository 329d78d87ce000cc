// Applies deploy/ to a real kube-apiserver on loopback, and checks that invalid variants are rejected. Starts no pod.
import { match, notEqual, throws } from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { randomUUID } from 'node:crypto';
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { createCertificate } from './certificate.mjs';
import { createServiceDirectory, findFreePorts, findProgram, startService } from './services.mjs';

const HOST = '127.0.0.1';
const INVALID_MUTATIONS = [
  { name: 'a misspelt field', from: 'livenessProbe:', to: 'livenesProbe:', expectedError: /unknown field/ },
  {
    name: 'a mount of an undefined volume',
    from: /(?<=mountPath: \/tmp\s+name: )tmp/,
    to: 'none',
    expectedError: /Not found: "none"/,
  },
  {
    name: 'a pod that may run as root',
    from: 'runAsNonRoot: true',
    to: 'runAsNonRoot: false',
    expectedError: /PodSecurity/,
  },
];

const findTool = (name) =>
  findProgram(name, 'micromamba create -p .tools -c conda-forge kubernetes-server kubernetes-client etcd');

async function startEtcd() {
  const [url, peerUrl] = (await findFreePorts(2)).map((port) => `http://${HOST}:${port}`);
  const args = [
    ...[`--listen-client-urls=${url}`, `--advertise-client-urls=${url}`, `--listen-peer-urls=${peerUrl}`],
    ...[`--initial-advertise-peer-urls=${peerUrl}`, `--initial-cluster=default=${peerUrl}`],
  ];
  const checkReady = () => fetch(`${url}/health`);
  return {
    url,
    ...(await startService({ program: findTool('etcd'), directory: createServiceDirectory('etcd'), args, checkReady })),
  };
}

async function startApiServer(etcdUrl) {
  const [kubectlPath, apiServerPath] = [findTool('kubectl'), findTool('kube-apiserver')];
  const directory = createServiceDirectory('kubernetes');
  const { cert, key } = createCertificate(directory, [HOST]);
  const [port] = await findFreePorts(1);
  const token = randomUUID();
  writeFileSync(join(directory, 'tokens.csv'), `${token},admin,admin,system:masters\n`);
  // Uses a separate kubeconfig, so that kubectl never connects to the user's cluster.
  const config = {
    clusters: [{ name: 'local', cluster: { server: `https://${HOST}:${port}`, 'certificate-authority': cert } }],
    users: [{ name: 'local', user: { token } }],
    contexts: [{ name: 'local', context: { cluster: 'local', user: 'local' } }],
    'current-context': 'local',
  };
  writeFileSync(join(directory, 'config'), JSON.stringify(config));
  const runKubectl = (args, input) =>
    execFileSync(kubectlPath, ['--kubeconfig=config', '--cache-dir=cache', ...args], {
      cwd: directory,
      input,
      encoding: 'utf8',
      stdio: 'pipe',
    });
  const args = [
    ...[`--etcd-servers=${etcdUrl}`, `--bind-address=${HOST}`, `--advertise-address=${HOST}`, `--secure-port=${port}`],
    ...[`--tls-cert-file=${cert}`, `--tls-private-key-file=${key}`, '--token-auth-file=tokens.csv'],
    ...[`--service-account-key-file=${key}`, `--service-account-signing-key-file=${key}`],
    ...[`--service-account-issuer=https://${HOST}`, '--service-cluster-ip-range=10.0.0.0/24'],
    ...['--authorization-mode=RBAC', '--endpoint-reconciler-type=none'],
  ];
  return {
    runKubectl,
    ...(await startService({
      directory,
      program: apiServerPath,
      args,
      checkReady: () => runKubectl(['get', '--raw=/readyz']),
    })),
  };
}

function checkManifests(runKubectl) {
  console.log(runKubectl(['version']).trim());
  const manifests = runKubectl(['kustomize', join(import.meta.dirname, '../deploy')]);
  // Treats warnings as errors: the Pod Security Standard only warns about a template, and rejects its pods later.
  const applyManifests = (text, ...flags) =>
    runKubectl(['apply', '--validate=strict', '--warnings-as-errors', ...flags, '-f-'], text);
  console.log(applyManifests(manifests).trim());
  for (const { name, from, to, expectedError } of INVALID_MUTATIONS) {
    const invalidManifests = manifests.replace(from, to);
    notEqual(invalidManifests, manifests, `The manifests contain no match for ${from}.`);
    throws(
      () => applyManifests(invalidManifests, '--dry-run=server'),
      ({ stderr }) => match(stderr, expectedError) ?? true,
      `${name} was accepted`,
    );
    console.log(`rejected: ${name}`);
  }
}

const etcd = await startEtcd();
try {
  const { runKubectl, stop } = await startApiServer(etcd.url);
  try {
    checkManifests(runKubectl);
  } finally {
    await stop();
  }
} finally {
  await etcd.stop();
}
