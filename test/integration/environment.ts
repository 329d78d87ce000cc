/** Configures the AWS SDK, in this process and its children, to use the local S3 server and no user configuration. */
import { inject } from 'vitest';

for (const name of Object.keys(process.env)) if (name.startsWith('AWS_')) delete process.env[name];
Object.assign(process.env, inject('s3Environment'));
