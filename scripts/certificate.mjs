import { execFileSync } from 'node:child_process';
import { join } from 'node:path';

/** Creates a self-signed certificate for the IP `addresses`, valid for one day. Returns the paths `{ cert, key }`. */
export function createCertificate(directory, addresses) {
  const [cert, key] = [join(directory, 'tls.crt'), join(directory, 'tls.key')];
  const names = addresses.map((address) => `IP:${address}`).join(',');
  const request = 'req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=millrace'.split(' ');
  execFileSync('openssl', [...request, '-addext', `subjectAltName=${names}`, '-out', cert, '-keyout', key], {
    stdio: 'pipe',
  });
  return { cert, key };
}
