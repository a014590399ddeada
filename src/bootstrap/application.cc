#include "bootstrap/application.h"

#include "base/hash.h"
#include "bootstrap/store/protocol.h"

namespace collectives::detail {

std::string Application::pack() const {
  return encode(failures, since, original_rank, encode_identity(identity));
}

Application Application::unpack(std::string_view bytes) {
  WireReader reader(bytes);
  return {reader.get<int>(), reader.get<Clock::rep>(), reader.get<int>(),
          decode_identity(reader.get<std::string>())};
}

std::string applications_for(const Job& job) {
  return fmt::format("{}{:016x}/", application_prefix,
                     hash_text(job.options.name, hash_text(job.facts.terms)));
}

std::string Invitation::pack() const {
  WireWriter writer;
  facts.write(writer);
  writer.put(welcome).put(membership.secret).put(membership.next_world_rank).put(membership.generation);
  for (const Identity& identity : membership.identities) writer.put(encode_identity(identity));
  return writer.take();
}

Invitation Invitation::unpack(std::string_view bytes) {
  WireReader reader(bytes);
  Invitation invitation{JobFacts::read(reader), {}, reader.get<std::string>()};
  invitation.membership = {{}, reader.get<std::string>(), reader.get<int>(), reader.get<int>()};
  while (!reader.done())
    invitation.membership.identities.push_back(decode_identity(reader.get<std::string>()));
  return invitation;
}

}  // namespace collectives::detail
