// Prepares a fresh clone: installs the dependencies if they are missing, and builds.
import { execSync } from 'node:child_process';
import { existsSync } from 'node:fs';

// `npm ci` also builds, through the `prepare` script.
execSync(existsSync('node_modules/.package-lock.json') ? 'node scripts/build.mjs' : 'npm ci --include=dev', {
  stdio: ['ignore', 2, 2],
});
