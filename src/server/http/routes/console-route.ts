/** Serves the console's static files. They contain no data, so only the page's API calls require a token. */
import { readFile } from 'node:fs/promises';
import { resolvePackagePath } from '../../../base/package-files.ts';
import type { App } from '../app.ts';

const CONTENT_SECURITY_POLICY = [
  "default-src 'none'",
  "script-src 'self'",
  "style-src 'self'",
  "img-src 'self'",
  "connect-src 'self'",
  "base-uri 'none'",
  "form-action 'none'",
  "frame-ancestors 'none'",
  "require-trusted-types-for 'script'",
].join('; ');

const CONSOLE_FILES = [
  { name: 'index.html', type: 'text/html', routes: ['/', '/jobs/*', '/runs/*', '/workers'] },
  { name: 'main.js', type: 'text/javascript', routes: ['/console/main.js'] },
  { name: 'main.css', type: 'text/css', routes: ['/console/main.css'] },
  { name: 'icon.svg', type: 'image/svg+xml', routes: ['/console/icon.svg'] },
];

/** Puts `token` in the URL fragment, which browsers do not send to servers. `viewPath` is a path such as /runs/ID. */
export const createSignInUrl = (origin: string, token: string, viewPath = '/'): string =>
  `${origin}${viewPath}#token=${encodeURIComponent(token)}`;

export function addConsoleRoutes(app: App): void {
  for (const { name, type, routes } of CONSOLE_FILES) {
    for (const route of routes) {
      app.get(route, { config: { token: 'none' }, schema: { hide: true } }, async (_, reply) => {
        const bytes = await readFile(resolvePackagePath(`dist/console/${name}`));
        return reply
          .headers({ 'content-security-policy': CONTENT_SECURITY_POLICY, 'referrer-policy': 'no-referrer' })
          .type(`${type}; charset=utf-8`)
          .send(bytes);
      });
    }
  }
}
