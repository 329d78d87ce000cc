import { startNats, startPostgres, startS3 } from '../../scripts/services.mjs';

export default async function startServices({ provide }) {
  const results = await Promise.allSettled([startPostgres(), startS3(), startNats()]);
  const services = results.flatMap((result) => (result.status === 'fulfilled' ? [result.value] : []));
  const stopServices = async () => void (await Promise.all(services.map((service) => service.stop())));
  const failure = results.find((result) => result.status === 'rejected');
  if (failure) {
    await stopServices();
    throw failure.reason;
  }
  const [postgres, s3, nats] = services;
  provide('postgresUrl', postgres.url);
  provide('s3Environment', s3.environment);
  provide('natsUrl', nats.url);
  return stopServices;
}
